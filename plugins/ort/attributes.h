#pragma once

#include <map>
#include <string_view>

#include "ort/abi.h"
#include "ort/schema.h"

namespace kvplug::ort {

// A node's attributes, within their ranges and with their defaults. An absent one is an empty list.
class Attributes {
 public:
  Attributes(const OpSchema& schema, const KernelInfo* info);

  bool declares(std::string_view name) const { return values_.count(name); }
  const std::vector<int64_t>& ints(std::string_view name) const { return values_.at(name).ints; }
  const std::vector<float>& floats(std::string_view name) const { return values_.at(name).floats; }
  size_t length(std::string_view name) const { return ints(name).size() + floats(name).size(); }
  int64_t integer(std::string_view name) const { return ints(name).at(0); }

 private:
  struct Values {
    std::vector<int64_t> ints;
    std::vector<float> floats;
  };
  std::map<std::string_view, Values> values_;
};

}  // namespace kvplug::ort
