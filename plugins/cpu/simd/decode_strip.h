// The register tile of decode's second matmul, weights times values, which both kinds of sweep use.
#pragma once

#include "cpu/simd/decode_tile.h"
#include "cpu/simd/matmul.h"

namespace kvplug::cpu {
namespace {
namespace decode {

// A register tile is a group of query rows by so many keys, or by as many vectors of a value.
constexpr int width(int rows) { return 4 * rows <= kAccumulators ? 4 : 2; }

// Adds Width vectors of each of `count` values, times each row's weights. An iteration calls fetch(its first slot), and
// takes Slots values.
template <class T, int Rows, int Width, int Slots, class Fetch>
KVPLUG_INLINE void multiply_value_strip(HeadRows rows, int64_t count, int64_t size, const float* weights,
                                        float* weighted, Fetch fetch) {
  Floats sums[Rows][Width];
  KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
    KVPLUG_UNROLL for (int i = 0; i < Width; ++i) sums[r][i] = load(weighted + r * size + i * kLanes);
  }
  int64_t slot = 0;
  KVPLUG_ROLLED do {
    fetch(slot);
    KVPLUG_UNROLL for (int left = Slots; left; --left, ++slot) {
      const T* value = rows.at<T>(slot);
      outer_product<float>(
          sums, [&](int r) { return splat(weights[r * kTileKeys + slot]); },
          [&](int i) { return load(value + i * kLanes); });
    }
  }
  while (slot < count);
  KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
    KVPLUG_UNROLL for (int i = 0; i < Width; ++i) store(weighted + r * size + i * kLanes, sums[r][i]);
  }
}

}  // namespace decode
}  // namespace
}  // namespace kvplug::cpu
