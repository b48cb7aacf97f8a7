// The two matmuls of one visit, for a group of a few query rows. Their loops are short, so they are unrolled, and each
// iteration prefetches a constant number of cache lines.
#pragma once

#include "cpu/simd/decode_strip.h"

namespace kvplug::cpu {
namespace {
namespace decode::few {

constexpr int kRun = 8;
constexpr int kStep = smaller(32, 4 * kLanes);  // elements of a key in an iteration

// Prefetches a line from each of the later rows in turn, so that all their streams advance together.
template <class Stored, int GroupCount>
struct Lookahead {
  HeadRows rows;
  uint64_t lines = 0;

  // Prefetches one group's share of the lines that match reading `Elements` elements.
  template <int Elements>
  KVPLUG_INLINE void fetch() {
    prefetch_lines<larger<int>(Elements * sizeof(Stored) / (GroupCount * kLineBytes), 1)>();
  }

  // Prefetches the rest, where a head is not a whole number of iterations.
  KVPLUG_INLINE void finish(uint64_t bytes) {
    KVPLUG_ROLLED while (lines / kRun * kLineBytes < bytes) prefetch_lines<1>();
  }

  template <int Count>
  KVPLUG_INLINE void prefetch_lines() {
    const HeadRows next{rows.slots + lines % kRun, rows.offset + int64_t(lines / kRun * kLineBytes)};
    KVPLUG_UNROLL for (int i = 0; i < Count; ++i) prefetch(next.at(i % kRun) + i / kRun * kLineBytes);
    lines += Count;
  }
};

// Multiplies Rows interleaved queries with Width keys. The results have yet to be summed across lanes.
template <class T, int Rows, int Width, class Later>
KVPLUG_INLINE void multiply_keys(Floats (&sums)[Rows][Width], HeadRows rows, int64_t size, const float* queries,
                                 Later& later) {
  const T* keys[Width];
  KVPLUG_UNROLL for (int i = 0; i < Width; ++i) keys[i] = rows.at<T>(i);
  int64_t d = 0;
  const auto add_vector = [&] {
    outer_product<T>(sums, [&](int r) { return load(queries + r * kLanes); }, [&](int i) { return load(keys[i] + d); });
    d += kLanes;
    queries += Rows * kLanes;
  };
  KVPLUG_ROLLED for (uint64_t iterations = uint64_t(size) / kStep; iterations; --iterations) {
    later.template fetch<Width * kStep>();
    KVPLUG_UNROLL for (int i = 0; i < kStep / kLanes; ++i) add_vector();
  }
  KVPLUG_ROLLED while (__builtin_expect(d < size, 0)) add_vector();
}

// scores[row][slot] = query . key
template <class T, int Rows, class Later>
KVPLUG_INLINE void score(HeadRows rows, int64_t size, const float* queries, float* scores, Later& later) {
  constexpr int kWidth = Rows == 1 ? kRun : width(Rows), kKeys = larger(kWidth, 4);
  KVPLUG_ROLLED for (int slot = 0; slot < kRun; slot += kKeys) {
    Floats pairs[Rows][kKeys / 2];
    KVPLUG_UNROLL for (int k = 0; k < kKeys; k += kWidth) {
      Floats sums[Rows][kWidth] = {};
      multiply_keys<T>(sums, {rows.slots + slot + k, rows.offset}, size, queries, later);
      KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
        KVPLUG_UNROLL for (int i = 0; i < kWidth; i += 2) pairs[r][(k + i) / 2] = add_pairs(sums[r][i], sums[r][i + 1]);
      }
    }
    KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPLUG_UNROLL for (int k = 0; k < kKeys; k += 4) {
        write(scores + r * kTileKeys + slot + k, fold_sum(add_pairs(pairs[r][k / 2], pairs[r][k / 2 + 1])));
      }
    }
  }
}

// weighted[row] += the sum of weights[row][slot] * value
template <class T, int Rows, class Later>
KVPLUG_INLINE void multiply_values(HeadRows rows, int64_t size, const float* weights, float* weighted, Later& later) {
  constexpr int kStrip = width(Rows) * kLanes, kSlots = 4;
  const auto fetch = [&](int64_t) { later.template fetch<kSlots * kStrip>(); };
  const float* end = weighted + size;
  KVPLUG_ROLLED for (; weighted + kStrip <= end; weighted += kStrip, rows.offset += kStrip * sizeof(T)) {
    multiply_value_strip<T, Rows, kStrip / kLanes, kSlots>(rows, kRun, size, weights, weighted, fetch);
  }
  if constexpr (kStrip > kRowPadding) {
    KVPLUG_ROLLED for (; weighted < end; weighted += kRowPadding, rows.offset += kRowPadding * sizeof(T)) {
      multiply_value_strip<T, Rows, kRowPadding / kLanes, 1>(rows, kRun, size, weights, weighted, [](int64_t) {});
    }
  }
}

}  // namespace decode::few
}  // namespace
}  // namespace kvplug::cpu
