// Decode's two products, for a few cache rows of one KV head and a group of its query rows.
//
// The innermost loops ask for the rows that come later, at the pace at which they use their own: requests in bursts
// stall the loads behind them, and memory idles in the gaps.
#pragma once

#include "cpu/simd/pages.h"
#include "cpu/simd/products.h"

namespace kvplug::cpu {
namespace {
namespace decode {

// A register tile is a group of query rows by `width` keys, or by as many vectors of a value.
constexpr int kMostRows = kAccumulators / 2 < 8 ? kAccumulators / 2 : 8;
constexpr int width(int rows) { return 4 * rows <= kAccumulators ? 4 : 2; }

// One KV head of some cache rows.
struct HeadRows {
  const char* const* slots;
  int64_t offset;

  template <class T = char>
  KVPLUG_INLINE const T* at(int64_t slot) const {
    return reinterpret_cast<const T*>(slots[slot] + offset);
  }
};

// Walks along the later rows, by fractions of a line. Asking for a line twice costs as much as loading it.
struct Lookahead {
  static constexpr int64_t kLine = 1 << 16;
  HeadRows rows;  // at the next line
  int64_t due;    // above 0, that line is to be asked for
  int64_t pace;   // for each vector of the present rows

  // Returns the number of lines that fall due, and passes them.
  KVPLUG_INLINE int64_t advance(int64_t vectors) {
    due += vectors * pace;
    const int64_t lines = (due + kLine - 1) >> 16;
    due -= lines * kLine, rows.offset += lines * kLineBytes;
    return lines;
  }

  // The same for at most one line, which it asks for in each of Count rows.
  template <int Count>
  KVPLUG_INLINE void fetch(int64_t vectors, int64_t slot) {
    if ((due += vectors * pace) <= 0) return;
    KVPLUG_UNROLL for (int i = 0; i < Count; ++i) prefetch(rows.at(slot + i));
    due -= kLine, rows.offset += kLineBytes;
  }
};

struct Visit {
  HeadRows now;
  Lookahead later;
  int64_t count, size;  // of the rows; multiples of 8 and of 16
  float factor;         // of the scores
  bool adds;            // to the scores that are there
};

using Product = void (*)(const Visit& visit, const float* from, float* to);

// The products of some queries with Width keys, yet to be summed across lanes.
template <class T, int Rows, int Width>
KVPLUG_INLINE void multiply_keys(Floats (&sums)[Rows][Width], const Visit& visit, int64_t slot, const float* queries) {
  const T* keys[Width];
  KVPLUG_UNROLL for (int i = 0; i < Width; ++i) keys[i] = visit.now.at<T>(slot + i);
  Lookahead later = visit.later;
  uint64_t d = 0;
  do {
    later.fetch<Width>(1, slot);
    outer_product<T>(sums, [&](int r) { return load(queries + r * kLanes); }, [&](int i) { return load(keys[i] + d); });
    queries += Rows * kLanes;
  } while ((d += kLanes) < uint64_t(visit.size));
}

// scores[row][slot] = query . key, where a vector is part of one query. The queries alternate by vectors.
template <class T, int Rows>
KVPLUG_KERNEL void score(const Visit& visit, const float* queries, float* scores) {
  constexpr int kWidth = width(Rows);
  for (int64_t slot = 0; slot < visit.count; slot += 4) {
    Floats pairs[Rows][2];
    KVPLUG_UNROLL for (int k = 0; k < 4; k += kWidth) {
      Floats sums[Rows][kWidth] = {};
      multiply_keys<T>(sums, visit, slot + k, queries);
      KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
        KVPLUG_UNROLL for (int i = 0; i < kWidth; i += 2) pairs[r][(k + i) / 2] = add_pairs(sums[r][i], sums[r][i + 1]);
      }
    }
    KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
      float* to = scores + r * kTileKeys + slot;
      const Quad found = fold_sum(add_pairs(pairs[r][0], pairs[r][1])) * visit.factor;
      write(to, visit.adds ? found + read<Quad>(to) : found);
    }
  }
}

constexpr int kQuads = kLanes / 4;
constexpr int kMostQuadVectors = kAccumulators / 4;

// The same, where a vector is four elements of each of kQuads queries, which leaves far less to sum across lanes.
// The keys must be floats already: converting them four at a time would cost more than that saves.
template <class T, int Vectors>
KVPLUG_KERNEL void score_quads(const Visit& visit, const float* queries, float* scores) {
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
      const Floats sum = add_pairs(add_pairs(sums[v][0], sums[v][1]), add_pairs(sums[v][2], sums[v][3]));
      write(found + v * kQuads, sum * visit.factor);
    }
    float* to = scores + slot;
    if (visit.adds) {
      KVPLUG_ROLLED for (int r = 0; r < Vectors * kQuads; ++r) found[r] += read<Quad>(to + r * kTileKeys);
    }
    KVPLUG_UNROLL for (int r = 0; r < Vectors * kQuads; ++r) write(to + r * kTileKeys, found[r]);
  }
}

// Adds Width vectors of the values, from element d on, under each row's weights.
template <class T, int Rows, int Width>
KVPLUG_INLINE void weigh_strip(const Visit& visit, Lookahead& ahead, int64_t d, const float* weights, float* weighted) {
  const int64_t size = visit.size;
  const HeadRows now{visit.now.slots, visit.now.offset + d * int64_t(sizeof(T))};
  const HeadRows later = ahead.rows;
  const int64_t lines = ahead.advance(Width);
  Floats sums[Rows][Width];
  KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
    KVPLUG_UNROLL for (int i = 0; i < Width; ++i) sums[r][i] = load(weighted + r * size + d + i * kLanes);
  }
  int64_t slot = 0;
  do {
    constexpr int most_lines = round_up(Width * kLanes * sizeof(T), kLineBytes) / kLineBytes;
    KVPLUG_UNROLL for (int i = 0; i < most_lines; ++i) {
      if (i < lines) prefetch(later.at(slot) + i * kLineBytes);
    }
    const T* value = now.at<T>(slot);
    outer_product<float>(
        sums, [&](int r) { return splat(weights[r * kTileKeys + slot]); },
        [&](int i) { return load(value + i * kLanes); });
  } while (++slot < visit.count);
  KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
    KVPLUG_UNROLL for (int i = 0; i < Width; ++i) store(weighted + r * size + d + i * kLanes, sums[r][i]);
  }
}

// weighted[row] += the sum of weights[row][slot] * value
template <class T, int Rows>
KVPLUG_KERNEL void weigh(const Visit& visit, const float* weights, float* weighted) {
  constexpr int kWidth = width(Rows);
  Lookahead later = visit.later;
  int64_t d = 0;
  for (; d + kWidth * kLanes <= visit.size; d += kWidth * kLanes) {
    weigh_strip<T, Rows, kWidth>(visit, later, d, weights, weighted);
  }
  // Heads are padded to kRowPadding, so narrow vectors leave nothing over.
  if constexpr (kWidth * kLanes > kRowPadding) {
    for (; d < visit.size; d += kRowPadding)
      weigh_strip<T, Rows, kRowPadding / kLanes>(visit, later, d, weights, weighted);
  }
}

}  // namespace decode
}  // namespace
}  // namespace kvplug::cpu
