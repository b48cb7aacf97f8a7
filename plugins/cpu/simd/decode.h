// Attention for a few query rows, where reading the cache is the cost. Rows are used where they lie: each comes
// from memory once for its whole head group, and the KV heads of a position are read together, as they are stored.
#pragma once

#include "cpu/simd/pages.h"
#include "cpu/simd/softmax.h"

namespace kvplug::cpu {
namespace {
namespace decode {

constexpr int kKeys = 32;
constexpr int kMostRows = kAccumulators / 4;
using Tile = RowTile<kKeys>;

// scores[r][0..3] = queries[r] · the four keys
template <int Rows, class T>
KVPLUG_INLINE void score_four(const float* queries, const PagedRows& cache, const T* const (&keys)[4], float* scores) {
  Floats sums[Rows][4] = {};
  const auto accumulate = [&](int d, auto load_key) {
    Floats query[Rows];
    KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) query[r] = load(queries + r * cache.padded_size + d);
    KVPLUG_UNROLL for (int k = 0; k < 4; ++k) {
      const Floats key = load_key(keys[k] + d);
      KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) sums[r][k] += query[r] * key;
    }
  };
  int d = 0;
  for (; d + kLanes <= cache.size; d += kLanes) accumulate(d, [](const T* at) { return load(at); });
  if (d < cache.size) accumulate(d, [&](const T* at) { return load_first(at, cache.size - d); });
  KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) write(scores + r * kKeys, lane_sums(sums[r]));
}

// weighted[r][0 .. Vectors * kLanes) += the sum over the tile of weights[r][k] * value k, from `offset` elements in
template <int Rows, int Vectors, class T, class Load>
KVPLUG_INLINE void weigh(const float* weights, const Tile& tile, int64_t offset, float* weighted, int stride,
                         Load load_value, Prefetcher& ahead) {
  Floats sums[Rows][Vectors];
  KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(weighted + r * stride + v * kLanes);
  }
  for (int k = 0; k < tile.count; ++k) {
    if (k % 8 == 0) ahead.step();
    const T* row = reinterpret_cast<const T*>(tile.rows[k]) + offset;
    Floats weight[Rows];
    KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) weight[r] = splat(weights[r * kKeys + k]);
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats value = load_value(row + v * kLanes);
      KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] += weight[r] * value;
    }
  }
  KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) store(weighted + r * stride + v * kLanes, sums[r][v]);
  }
}

int row_groups(const Pass& pass) { return (pass.rows + kMostRows - 1) / kMostRows; }

// Calls visit(first row, constant count) for groups of nearly equal size that fit the registers.
template <class Visit>
KVPLUG_INLINE void for_row_groups(const Pass& pass, Visit&& visit) {
  const int size = (pass.rows + row_groups(pass) - 1) / row_groups(pass);
  for (int row = 0; row < pass.rows; row += size) {
    with_constant<kMostRows>(smaller(size, pass.rows - row), [&](auto count) { visit(row, count); });
  }
}

template <class T>
void score_tile(const Pass& pass, const Tile& keys, const Tile& next, float* scores) {
  const PagedRows cache = pass.keys;
  Prefetcher ahead(next, pass.heads * pass.values.size * sizeof(T), pass.heads * row_groups(pass) * (kKeys / 4));
  for (int head = 0; head < pass.heads; ++head) {
    for_row_groups(pass, [&](int row, auto rows) {
      const int at = head * pass.rows + row;
      for (int k = 0; k < keys.count; k += 4) {
        const T* four[4];
        KVPLUG_UNROLL for (int i = 0; i < 4; ++i) {
          four[i] = reinterpret_cast<const T*>(keys.rows[smaller(k + i, keys.count - 1)]) + head * cache.size;
        }
        ahead.step();
        score_four<rows>(pass.queries + at * cache.padded_size, cache, four, scores + at * kKeys + k);
      }
    });
  }
}

template <class T>
void weigh_tile(const Pass& pass, const Tile& values, const Tile& next, const float* weights) {
  const int size = pass.values.size, stride = pass.values.padded_size;
  const int steps = pass.heads * row_groups(pass) * larger(1, size / (4 * kLanes)) * (kKeys / 8);
  Prefetcher ahead(next, pass.heads * pass.keys.size * sizeof(T), steps);
  for (int head = 0; head < pass.heads; ++head) {
    for_row_groups(pass, [&](int row, auto rows) {
      const int at = head * pass.rows + row;
      const auto columns = [&](int d, auto vectors, auto load_value) {
        weigh<rows, vectors, T>(weights + at * kKeys, values, head * size + d, pass.weighted + at * stride + d, stride,
                                load_value, ahead);
      };
      const auto whole = [](const T* from) { return load(from); };
      int d = 0;
      for (; d + 4 * kLanes <= size; d += 4 * kLanes) columns(d, std::integral_constant<int, 4>{}, whole);
      for (; d + kLanes <= size; d += kLanes) columns(d, std::integral_constant<int, 1>{}, whole);
      const auto tail = [&](const T* from) { return load_first(from, size - d); };
      if (d < size) columns(d, std::integral_constant<int, 1>{}, tail);
    });
  }
}

// Turns the tile's scores into weights under each row's running maximum. `sums` holds a vector a row.
void softmax_tile(const Pass& pass, int64_t first, int count, float* scores, float* sums) {
  cap_scores(scores, pass.heads * pass.rows * kKeys, pass.softcap);
  for (int head = 0, at = 0; head < pass.heads; ++head) {
    for (int row = 0; row < pass.rows; ++row, ++at, scores += kKeys, sums += kLanes) {
      mask_scores(pass.masks[row], first, count, scores, 1);
      fill(scores + count, kKeys - count, kHidden);
      Floats best = load(scores), sum = load(sums);
      KVPLUG_UNROLL for (int k = kLanes; k < kKeys; k += kLanes) best = larger(best, load(scores + k));
      float& maximum = pass.maxima[at];
      if (const float found = lane_max(best); found > maximum) {
        const Floats shrink = exp2(splat(maximum - found));
        float* weighted = pass.weighted + at * pass.values.padded_size;
        for (int d = 0; d < pass.values.size; d += kLanes) store(weighted + d, load(weighted + d) * shrink);
        sum *= shrink;
        maximum = found;
      }
      const Floats shift = splat(maximum);
      KVPLUG_UNROLL for (int k = 0; k < kKeys; k += kLanes) {
        const Floats weight = exp2(load(scores + k) - shift);
        store(scores + k, weight);
        sum += weight;
      }
      store(sums, sum);
    }
  }
}

int64_t scratch_floats(const Pass& pass) { return int64_t(pass.heads) * pass.rows * (kKeys + kLanes); }

void run(const Pass& pass, float* scratch) {
  const int rows = pass.heads * pass.rows;
  float* scores = scratch;
  float* sums = scores + rows * kKeys;
  fill(scratch, scratch_floats(pass), 0);
  fill(pass.maxima, rows, kNoMaximum);
  fill(pass.weighted, int64_t(rows) * pass.values.padded_size, 0);

  with_type(pass.cache_type, [&](auto element) {
    using T = decltype(element);
    Tile keys, values;
    keys.locate(pass.keys, pass.begin, pass.end);
    Prefetcher(keys, pass.heads * pass.keys.size * sizeof(T), 1).step();
    for (int64_t first = pass.begin; first < pass.end; first += kKeys) {
      values.locate(pass.values, first, pass.end);
      score_tile<T>(pass, keys, values, scores);
      softmax_tile(pass, first, keys.count, scores, sums);
      keys.locate(pass.keys, first + kKeys, pass.end);
      weigh_tile<T>(pass, values, keys, scores);
    }
  });
  for (int row = 0; row < rows; ++row) pass.sums[row] = lane_sum(load(sums + row * kLanes));
}

}  // namespace decode
}  // namespace
}  // namespace kvplug::cpu
