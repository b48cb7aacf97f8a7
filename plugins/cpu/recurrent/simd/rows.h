// Reading and writing the recurrent ops' activations, whatever their type. Places are in elements.
#pragma once

#include "cpu/simd/rows.h"

namespace kvplug::cpu::recurrent {
namespace {

KVPLUG_INLINE int64_t bytes_of(ElementType type, int64_t elements) {
  return elements * (type == ElementType::float32 ? 4 : 2);
}

// Zeros follow the values, up to a multiple of kRowPadding.
KVPLUG_INLINE void read_row(ElementType type, const void* tensor, int64_t place, float* values, int64_t count) {
  upcast(type, static_cast<const char*>(tensor) + bytes_of(type, place), values, count, 1);
}

KVPLUG_INLINE void write_row(ElementType type, const float* values, void* tensor, int64_t place, int64_t count) {
  downcast(type, values, static_cast<char*>(tensor) + bytes_of(type, place), count, 1);
}

// A task's rows are short and far apart, so the hardware does not foresee them.
KVPLUG_INLINE void prefetch_row(ElementType type, const void* tensor, int64_t place, int64_t count) {
  const char* row = static_cast<const char*>(tensor) + bytes_of(type, place);
  for (int64_t at = 0; at < bytes_of(type, count); at += 64) __builtin_prefetch(row + at, 0, 2);
}

}  // namespace
}  // namespace kvplug::cpu::recurrent
