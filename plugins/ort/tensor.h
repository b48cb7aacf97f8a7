#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <numeric>
#include <vector>

#include "cpu/element_type.h"
#include "ort/errors.h"

namespace kvplug::ort {

using OwnedTypeAndShape = std::unique_ptr<TypeAndShape, std::decay_t<decltype(ReleaseTensorTypeAndShapeInfo)>>;

struct Tensor {
  ElementType type;
  std::vector<int64_t> shape;
  void* data = nullptr;

  explicit Tensor(const TypeAndShape* info) {
    int code;
    size_t rank;
    expect(GetTensorElementType(info, &code));
    expect(GetDimensionsCount(info, &rank));
    type = ElementType(code);
    shape.resize(rank);
    expect(GetDimensions(info, shape.data(), rank));
  }

  static Tensor of(Value* value) {
    TypeAndShape* info;
    expect(GetTensorTypeAndShape(value, &info));
    Tensor tensor(OwnedTypeAndShape(info).get());
    expect(GetTensorMutableData(value, &tensor.data));
    return tensor;
  }

  int64_t elements() const { return std::accumulate(shape.begin(), shape.end(), int64_t(1), std::multiplies<>()); }
  int64_t bytes() const { return elements() * element_bytes(type); }

  bool overlaps(const Tensor& other) const {
    const auto start = reinterpret_cast<uintptr_t>(data), other_start = reinterpret_cast<uintptr_t>(other.data);
    return std::max(start, other_start) < std::min(start + bytes(), other_start + other.bytes());
  }

  template <class T>
  const T* as() const {
    return static_cast<const T*>(data);
  }
};

}  // namespace kvplug::ort
