// The two matmuls of one visit, for a group of many query rows. The cache rows are already float32.
#pragma once

#include "cpu/simd/decode_strip.h"

namespace kvplug::cpu {
namespace {
namespace decode::many {

// Paces the prefetching of the later rows, in fixed-point fractions of a line. Prefetching a line twice costs as much
// as loading it.
struct Lookahead {
  static constexpr int64_t kLine = 1 << 16;
  HeadRows rows;  // at the next line
  int64_t due;    // above 0, that line is due to be prefetched
  int64_t pace;   // for each vector of the present rows

  // Returns the number of lines that fall due, and moves past them.
  KVPLUG_INLINE int64_t advance(int64_t vectors) {
    due += vectors * pace;
    const int64_t lines = (due + kLine - 1) >> 16;
    due -= lines * kLine;
    rows.offset += lines * kLineBytes;
    return lines;
  }

  // Advances by at most one line, and prefetches it in each of Count rows.
  template <int Count>
  KVPLUG_INLINE void fetch(int64_t vectors, int64_t slot) {
    if ((due += vectors * pace) <= 0) return;
    KVPLUG_UNROLL for (int i = 0; i < Count; ++i) prefetch(rows.at(slot + i));
    due -= kLine;
    rows.offset += kLineBytes;
  }
};

struct Visit {
  HeadRows now;
  Lookahead later;
  int64_t count, size;  // of the rows; multiples of 16
};

using Matmul = void (*)(const Visit& visit, const float* from, float* to);

constexpr int kQuads = kLanes / 4;
constexpr int kMaxScoreVectors = kAccumulators / 4;

// scores[row][slot] = query . key, where a vector is four elements of each of kQuads queries. That leaves little to
// sum across lanes.
template <class T, int Vectors>
KVPLUG_KERNEL void score(const Visit& visit, const float* queries, float* scores) {
  for (int64_t slot = 0; slot < visit.count; slot += 4) {
    Floats sums[Vectors][4] = {};
    const T* keys[4];
    KVPLUG_UNROLL for (int i = 0; i < 4; ++i) keys[i] = visit.now.at<T>(slot + i);
    Lookahead later = visit.later;
    const float* query = queries;
    int64_t d = 0;
    do {
      later.fetch<4>(16 / kLanes, slot);
      KVPLUG_UNROLL for (int quad = 0; quad < 4; ++quad, d += 4, query += Vectors * kLanes) {
        outer_product<T>(
            sums, [&](int v) { return load(query + v * kLanes); }, [&](int i) { return splat_quad(keys[i] + d); });
      }
    } while (d < visit.size);
    Quad found[Vectors * kQuads];
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
      write(found + v * kQuads, add_pairs(add_pairs(sums[v][0], sums[v][1]), add_pairs(sums[v][2], sums[v][3])));
    }
    KVPLUG_UNROLL for (int r = 0; r < Vectors * kQuads; ++r) write(scores + r * kTileKeys + slot, found[r]);
  }
}

constexpr int kMaxValueRows = 6;

// weighted[row] += the sum of weights[row][slot] * value
template <int Rows>
KVPLUG_KERNEL void multiply_values(const Visit& visit, const float* weights, float* weighted) {
  constexpr int kWidth = width(Rows);
  Lookahead ahead = visit.later;
  int64_t d = 0;
  const auto add_strip = [&]<int Width>(Constant<Width>) {
    const HeadRows now{visit.now.slots, visit.now.offset + d * int64_t(sizeof(float))};
    const HeadRows later = ahead.rows;
    const int64_t lines = ahead.advance(Width);
    const auto fetch = [&](int64_t slot) __attribute__((always_inline)) {
      KVPLUG_ROLLED for (int64_t line = 0; line < lines; ++line) prefetch(later.at(slot) + line * kLineBytes);
    };
    multiply_value_strip<float, Rows, Width, 1>(now, visit.count, visit.size, weights, weighted + d, fetch);
    d += Width * kLanes;
  };
  while (d + kWidth * kLanes <= visit.size) add_strip(Constant<kWidth>{});
  // Heads are padded to kRowPadding, so narrow vectors leave nothing over.
  if constexpr (kWidth * kLanes > kRowPadding) {
    while (d < visit.size) add_strip(Constant<kRowPadding / kLanes>{});
  }
}

}  // namespace decode::many
}  // namespace
}  // namespace kvplug::cpu
