// A panel of query rows over one tile of keys: its scores, its softmax and its sum of values.
//
// Query rows lie across a vector's lanes. Keys and values are then broadcast one element at a time, so neither is
// transposed, any head size works, and the online softmax needs no step across lanes.
#pragma once

#include "cpu/simd/matmul.h"
#include "cpu/simd/pages.h"
#include "cpu/simd/softmax.h"

namespace kvplug::cpu {
namespace {
namespace prefill {

constexpr int kVectors = 3;                // of query rows in a panel
constexpr int kPanel = kVectors * kLanes;  // rows
// Keys, or value elements, in a register tile. A panel of fewer vectors needs a longer strip to keep the core busy.
constexpr int kMaxStrip = 8;
template <int Vectors>
constexpr int kStrip = kAccumulators / Vectors < kMaxStrip ? kAccumulators / Vectors : kMaxStrip;
template <int Vectors>
using Registers = Floats[kStrip<Vectors>][Vectors];

// The length of a query, and of a key with its rotary part.
int depth(const Pass& pass) { return pass.rotary.size ? pass.keys.padded_size + pass.rotary.size : pass.keys.size; }

// A latent row is the key, and starts with the value. One copy of it serves as both.
bool values_are_keys(const Pass& pass) {
  return pass.values.base == pass.keys.base && pass.values.row_bytes == pass.keys.row_bytes &&
         pass.values.size <= pass.keys.size && !pass.paired;
}

// Rows of a power-of-two length would all fall into a few sets of the L1 cache.
int key_stride(const Pass& pass) { return (pass.keys.padded_size + pass.rotary.padded_size) | kRowPadding; }
int value_stride(const Pass& pass) {
  return values_are_keys(pass) ? key_stride(pass) : pass.values.padded_size | kRowPadding;
}

// A tile shares the L2 cache with the next one, which is on its way.
int tile_keys(const Pass& pass) { return key_stride(pass) > 384 ? kTileKeys / 2 : kTileKeys; }

// The state of kPanel query rows, each array [...][kPanel].
struct Panel {
  float *queries, *weighted, *maxima, *sums;

  static int64_t floats(const Pass& pass) { return (depth(pass) + pass.values.size + kMaxStrip + 2) * kPanel; }

  Panel(const Pass& pass, float* panels, int row)
      : queries(panels + row / kPanel * floats(pass)),
        weighted(queries + depth(pass) * kPanel),
        maxima(weighted + (pass.values.size + kMaxStrip) * kPanel),
        sums(maxima + kPanel) {}
};

// tile[s][v] += the sum over i < depth of scalars[s * across + i * along] * panel[i][v]
template <class T, int Strip, int Vectors>
KVPLUG_INLINE void multiply(Floats (&tile)[Strip][Vectors], const float* scalars, int64_t across, int64_t along,
                            const float* panel, int depth) {
  _Pragma("GCC unroll 4") for (int i = 0; i < depth; ++i, scalars += along, panel += kPanel) {
    constexpr bool is_short = std::is_same_v<T, ShortPair>;
    outer_product<T>(
        tile, [&](int s) { return is_short ? splat_shorts(scalars + s * across) : splat(scalars[s * across]); },
        [&](int v) { return is_short ? load_shorts(panel + v * kLanes) : load(panel + v * kLanes); });
  }
}

template <int Strip, int Vectors>
KVPLUG_INLINE void store_tile(float* to, const Floats (&tile)[Strip][Vectors]) {
  KVPLUG_UNROLL for (int s = 0; s < Strip; ++s) {
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) store(to + s * kPanel + v * kLanes, tile[s][v]);
  }
}

template <class T, int Vectors>
KVPLUG_KERNEL void score(const Pass& pass, const Panel& panel, const float* keys, int count, float* scores,
                         Prefetcher& ahead) {
  const int stride = key_stride(pass), size = depth(pass);
  for (int k = 0; k < count; k += kStrip<Vectors>) {
    ahead.step();
    Registers<Vectors> tile = {};
    multiply<T>(tile, keys + k * stride, stride, 1, panel.queries, size);
    if constexpr (std::is_same_v<T, Pair>) {
      KVPLUG_UNROLL for (auto& key : tile) { KVPLUG_UNROLL for (Floats& scores : key) scores *= pass.score_scale; }
    }
    store_tile(scores + k * kPanel, tile);
  }
}

template <int Vectors>
struct SoftmaxStep {
  Floats sums[Vectors];     // of the tile's weights
  Floats rescale[Vectors];  // takes earlier sums to the new maxima
};

// One step of the online softmax, which turns a tile's scores into weights.
template <int Vectors>
KVPLUG_INLINE SoftmaxStep<Vectors> softmax(const Panel& panel, int count, float* scores) {
  SoftmaxStep<Vectors> step = {};
  auto& [sums, rescale] = step;
  Floats maxima[Vectors];
  KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) maxima[v] = load(panel.maxima + v * kLanes);
  for (const float* at = scores; at < scores + count * kPanel; at += kPanel) {
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) maxima[v] = larger(load(at + v * kLanes), maxima[v]);
  }
  for (float* at = scores; at < scores + count * kPanel; at += kPanel) {
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats weight = exp2(load(at + v * kLanes) - maxima[v]);
      store(at + v * kLanes, weight);
      sums[v] += weight;
    }
  }
  KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
    rescale[v] = exp2(load(panel.maxima + v * kLanes) - maxima[v]);
    store(panel.maxima + v * kLanes, maxima[v]);
    store(panel.sums + v * kLanes, load(panel.sums + v * kLanes) * rescale[v] + sums[v]);
  }
  return step;
}

template <int Vectors>
KVPLUG_KERNEL void multiply_values(const Pass& pass, const Panel& panel, const float* values, int count,
                                   const float* weights, const Floats (&rescale)[Vectors], Prefetcher& ahead) {
  const int stride = value_stride(pass);
  for (int d = 0; d < pass.values.size; d += kStrip<Vectors>) {
    ahead.step();
    float* weighted = panel.weighted + d * kPanel;
    Registers<Vectors> tile;
    KVPLUG_UNROLL for (int s = 0; s < kStrip<Vectors>; ++s) {
      KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) tile[s][v] =
          load(weighted + s * kPanel + v * kLanes) * rescale[v];
    }
    multiply<float>(tile, values + d, 1, stride, weights, count);
    store_tile(weighted, tile);
  }
}

}  // namespace prefill
}  // namespace
}  // namespace kvplug::cpu
