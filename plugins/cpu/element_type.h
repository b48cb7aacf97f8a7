#pragma once

#include <cstdint>

namespace kvplug {

// The values are ONNX's.
enum class ElementType : int {
  float32 = 1,
  int8 = 3,
  int32 = 6,
  int64 = 7,
  float16 = 10,
  bfloat16 = 16,
  float8_e4m3fn = 17
};

constexpr bool is_quantised(ElementType type) {
  return type == ElementType::int8 || type == ElementType::float8_e4m3fn;
}

constexpr int64_t element_bytes(ElementType type) {
  if (is_quantised(type)) return 1;
  if (type == ElementType::int64) return 8;
  return type == ElementType::float16 || type == ElementType::bfloat16 ? 2 : 4;
}

}  // namespace kvplug
