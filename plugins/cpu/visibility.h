#pragma once

#include <vector>

#include "cpu/attention.h"

namespace kvplug::cpu {

// The keys that each token of a step sees.
class Visibility {
 public:
  explicit Visibility(const Attention& attention);
  Visibility(const Visibility&) = delete;  // the masks point into depths_

  const RowMask& operator[](int64_t token) const { return masks_[token]; }

 private:
  std::vector<RowMask> masks_;
  std::vector<int32_t> depths_;
};

}  // namespace kvplug::cpu
