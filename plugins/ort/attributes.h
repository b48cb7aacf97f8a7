#pragma once

#include <string_view>

#include "ort/abi.h"
#include "ort/schema.h"

namespace kvplug::ort {

// A node's attributes, within their ranges and with their defaults. An absent one is an empty list.
class Attributes {
 public:
  Attributes(const OpSchema& schema, const KernelInfo* info);

  bool declares(std::string_view name) const { return index_of(name) < values_.size(); }
  const std::vector<int64_t>& ints(std::string_view name) const { return values_.at(index_of(name)).ints; }
  const std::vector<float>& floats(std::string_view name) const { return values_.at(index_of(name)).floats; }
  size_t length(std::string_view name) const { return ints(name).size() + floats(name).size(); }
  int64_t integer(std::string_view name) const { return ints(name).at(0); }

 private:
  struct Values {
    std::string_view name;
    std::vector<int64_t> ints;
    std::vector<float> floats;
  };

  // A linear search beats a map here, since most names differ in length. Every run looks up many.
  size_t index_of(std::string_view name) const {
    size_t i = 0;
    while (i < values_.size() && values_[i].name != name) ++i;
    return i;
  }

  std::vector<Values> values_;
};

}  // namespace kvplug::ort
