// The classes of py_plugins/kvplug/ops/schema.py, with which schemas.gen.h declares each op.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "cpu/element_type.h"

namespace kvplug::ort {

struct Dim {
  std::string name;
  int64_t minimum, maximum, plus;
};

struct TypeGroup {
  std::string name;
  std::vector<ElementType> types;
};

struct TensorSchema {
  std::string name;
  TypeGroup group;
  std::vector<Dim> dims;
  bool required;
  std::string present_if;
  std::string strides, offset;  // the attributes that can place it in a larger buffer
  std::string updates;

  // An output's type, from that of its group's inputs or, if there are none, of the activations.
  ElementType output_type(ElementType source) const {
    return std::count(group.types.begin(), group.types.end(), source) ? source : group.types[0];
  }
};

struct AttributeSchema {
  std::string name;
  bool is_float;
  std::optional<double> default_value;
  double minimum, maximum;
  // A list may have `fixed_length` values, or as many as the dimension `length_dim`. A scalar has neither.
  size_t fixed_length;
  std::string length_dim;
  std::string scales;
  bool required;

  bool is_list() const { return fixed_length || !length_dim.empty(); }
};

// One version of an op.
struct OpSchema {
  std::string name;
  int since_version;
  std::vector<TensorSchema> inputs, outputs;
  std::vector<AttributeSchema> attributes;
};

}  // namespace kvplug::ort
