// A panel's two matmuls in int16, of which VNNI multiplies two in the time of one float32. See Pass::rounded.
//
// Rows are scaled by their norms, so by Cauchy-Schwarz no dot product overflows, whatever its length.
#pragma once

#include "cpu/simd/prefill_winograd.h"

namespace kvplug::cpu {
namespace {
namespace prefill {

constexpr float kLargest = 16383;  // so that the sum of two values fits too

// Returns what one unit is worth in a row with this sum of squares. If that is not finite, nor is any result. The floor
// covers the values whose squares vanish.
KVPLUG_INLINE float scale_for(float squares) { return __builtin_sqrtf(squares + 0x1p-100f) * (1 / kLargest); }

KVPLUG_INLINE float sum_of_squares(const float* row, int padded_size) {
  Floats squares = {};
  for (int i = 0; i < padded_size; i += kLanes) squares += load(row + i) * load(row + i);
  return lane_sum(squares);
}

KVPLUG_INLINE Words rounded(Floats x, Floats factor) { return Words(x * factor + kRounder); }

KVPLUG_INLINE Floats pair_of(Floats low, Floats high, Floats factor) {
  return Floats((rounded(low, factor) & 0xFFFF) | rounded(high, factor) << 16);
}

KVPLUG_INLINE Floats to_floats(Floats sums) { return __builtin_convertvector(Ints(sums), Floats); }

// Rounds queries that lie across the lanes, [size][stride], to [pairs][stride]. Their scales follow those.
KVPLUG_KERNEL void round_queries(float* queries, int size, int stride) {
  for (float* first = queries; first < queries + stride; first += kLanes) {
    const auto element = [&](int i) { return i < size ? load(first + i * stride) : Floats{}; };
    Floats squares = {}, scales;
    for (int i = 0; i < size; ++i) squares += element(i) * element(i);
    for (int lane = 0; lane < kLanes; ++lane) scales[lane] = scale_for(squares[lane]);
    for (int i = 0; i < size; i += 2) store(first + i / 2 * stride, pair_of(element(i), element(i + 1), 1 / scales));
    store(first + (size + 1) / 2 * stride, scales);
  }
}

// Rounds each key in place, to pairs of neighbouring elements. Its scale follows those, at padded_size / 2.
KVPLUG_KERNEL void round_keys(float* keys, int count, int padded_size, int stride) {
  for (float* key = keys; key < keys + count * stride; key += stride) {
    const float scale = scale_for(sum_of_squares(key, padded_size));
    for (int i = 0; i < padded_size; i += kLanes) {
      write(key + i / 2, low_shorts(rounded(load(key + i), splat(1 / scale)) & 0xFFFF));
    }
    key[padded_size / 2] = scale;
  }
}

// Rounds a tile of values in place, so that row j has the pairs of values 2j and 2j + 1. Returns their one scale.
KVPLUG_KERNEL float round_values(float* values, int count, int padded_size, int stride) {
  float largest = 0;
  for (int k = 0; k < count; ++k) {
    const float own = sum_of_squares(values + k * stride, padded_size);
    if (own > largest || own != own) largest = own;
  }
  const float scale = scale_for(largest);
  for (int k = 0; k < count; k += 2) {
    for (int i = 0; i < padded_size; i += kLanes) {
      const Floats next = k + 1 < count ? load(values + (k + 1) * stride + i) : Floats{};
      store(values + k / 2 * stride + i, pair_of(load(values + k * stride + i), next, splat(1 / scale)));
    }
  }
  return scale;
}

// Adds each key's term for Winograd's inner product, after its scale.
KVPLUG_KERNEL void add_key_terms(const Pass& pass, float* keys, int count) {
  const int stride = key_stride(pass), words = (pass.keys.size + 1) / 2;
  for (float* key = keys; key < keys + count * stride; key += stride) {
    write(key + pass.keys.padded_size / 2 + 1, winograd::term_along(key, words));
  }
}

// The plain counterpart of winograd::PanelSide, which needs no terms.
template <int Vectors>
struct PanelSide {
  static constexpr int kStrip = prefill::kStrip<Vectors>, kWidth = Vectors;
  const float* panel;
  int words;

  KVPLUG_INLINE void multiply(Registers<Vectors>& tile, const float* scalars, const float*, int64_t across,
                              int64_t along) const {
    KVPLUG_UNROLL for (auto& row : tile) { KVPLUG_UNROLL for (Floats& sum : row) sum = Floats{}; }
    prefill::multiply<ShortPair>(tile, scalars, across, along, panel, words);
  }
};

template <class Side>
KVPLUG_KERNEL void score_rounded(const Pass& pass, const Panel& panel, const float* keys, int count, float* scores,
                                 Prefetcher& ahead) {
  const int stride = key_stride(pass), pairs = (pass.keys.size + 1) / 2;
  const float *query_scales = panel.queries + pairs * kPanel, *key_scales = keys + pass.keys.padded_size / 2;
  const Side queries{panel.queries, pairs};
  for (int k = 0; k < count; k += Side::kStrip) {
    if (k % kStrip<Side::kWidth> == 0) ahead.step();
    Floats tile[Side::kStrip][Side::kWidth];
    queries.multiply(tile, keys + k * stride, key_scales + k * stride + 1, stride, 1);
    KVPLUG_UNROLL for (int s = 0; s < Side::kStrip; ++s) {
      KVPLUG_UNROLL for (int v = 0; v < Side::kWidth; ++v) {
        tile[s][v] = to_floats(tile[s][v]) * (load(query_scales + v * kLanes) * key_scales[(k + s) * stride]);
      }
    }
    store_tile(scores + k * kPanel, tile);
  }
}

// Rounds a tile's weights in place, to pairs of neighbouring keys. They are scaled by their own sum, and not by the
// row's, so an attention sink costs the other tiles no precision, and its product with the values cannot overflow.
template <int Vectors>
KVPLUG_INLINE void round_weights(float* weights, int count, const Floats (&sums)[Vectors], Floats (&scales)[Vectors]) {
  Floats factors[Vectors];
  KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
    scales[v] = sums[v] / kLargest + __FLT_MIN__;
    factors[v] = 1 / scales[v];
  }
  if (count % 2) fill(weights + count * kPanel, kPanel, 0);
  for (int k = 0; k < count; k += 2) {
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
      const float* first = weights + k * kPanel + v * kLanes;
      store(weights + k / 2 * kPanel + v * kLanes, pair_of(load(first), load(first + kPanel), factors[v]));
    }
  }
}

template <class Side, int Vectors>
KVPLUG_KERNEL void multiply_rounded_values(const Pass& pass, const Panel& panel, const float* values, float value_scale,
                                           int count, float* weights, const SoftmaxStep<Vectors>& step,
                                           Prefetcher& ahead) {
  Floats scales[Vectors];
  round_weights<Vectors>(weights, count, step.sums, scales);
  KVPLUG_UNROLL for (Floats& scale : scales) scale *= value_scale;
  const int stride = value_stride(pass), pairs = (count + 1) / 2;
  const Side side{weights, pairs};
  float terms[kLanes];
  for (int d = 0; d < pass.values.size; d += Side::kStrip) {
    if (d % kStrip<Vectors> == 0) ahead.step();
    if (std::is_same_v<Side, winograd::PanelSide> && d % kLanes == 0) {
      write(terms, winograd::terms_across(values + d, stride, pairs));
    }
    float* weighted = panel.weighted + d * kPanel;
    Floats tile[Side::kStrip][Vectors];
    side.multiply(tile, values + d, terms + d % kLanes, 1, stride);
    KVPLUG_UNROLL for (int s = 0; s < Side::kStrip; ++s) {
      KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats earlier = load(weighted + s * kPanel + v * kLanes) * step.rescale[v];
        tile[s][v] = to_floats(tile[s][v]) * scales[v] + earlier;
      }
    }
    store_tile(weighted, tile);
  }
}

}  // namespace prefill
}  // namespace
}  // namespace kvplug::cpu
