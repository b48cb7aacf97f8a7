// Conversions of whole rows.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/convert.h"

namespace kvplug::cpu {
namespace {

// Converts a row to float32 and applies `change`. Zeros follow, up to a multiple of kRowPadding.
template <class T, class Change>
KVPLUG_INLINE void upcast_row(const T* from, float* to, int64_t count, Change change) {
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    KVPLUG_UNROLL for (int j = 0; j < 4 * kLanes; j += kLanes) store(to + i + j, change(load(from + i + j)));
  }
  KVPLUG_ROLLED for (; i + kLanes <= count; i += kLanes) store(to + i, change(load(from + i)));
  for (; i % kRowPadding || i < count; i += kLanes) {
    store(to + i, i < count ? change(load_first(from + i, count - i)) : Floats{});
  }
}

template <class T>
KVPLUG_INLINE void upcast_row(const T* from, float* to, int64_t count) {
  upcast_row(from, to, count, [](Floats x) { return x; });
}

// Stores values(i) at each vector's first element i.
template <class T, class Values>
KVPLUG_INLINE void downcast_row(T* to, int64_t count, Values values) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, values(i));
  if (i < count) store_first(to + i, values(i), count - i);
}

void upcast(ElementType type, const void* stored, float* values, int64_t count, float factor) {
  with_type(type, [&]<class T>(T) {
    const auto* from = static_cast<const T*>(stored);
    // Even a factor of 1 would change the bits of some pairs.
    factor == 1 ? upcast_row(from, values, count)
                : upcast_row(from, values, count, [&](Floats x) { return x * factor; });
  });
}

void downcast(ElementType type, const float* values, void* stored, int64_t count, float scale) {
  with_type(type, [&]<class T>(T) {
    downcast_row(static_cast<T*>(stored), count, [=](int64_t i) {
      const Floats x = i + kLanes <= count ? load(values + i) : load_first(values + i, count - i);
      // A true division, if any: multiplying by the reciprocal rounds some values to the other side of a tie.
      return sizeof(T) == 1 && scale != 1 ? x / scale : x;
    });
  });
}

void weighted_sum(ElementType type, const WeightedRows& terms, void* stored, int64_t count) {
  with_type(type, [&, terms]<class T>(T) {
    if constexpr (sizeof(T) > 1) {
      downcast_row(static_cast<T*>(stored), count, [&](int64_t i) {
        Floats total = load(terms.rows + i) * terms.factors[0];
        for (int64_t row = 1; row < terms.count; ++row) {
          total += load(terms.rows + row * terms.stride + i) * terms.factors[row];
        }
        return total;
      });
    }
  });
}

}  // namespace
}  // namespace kvplug::cpu
