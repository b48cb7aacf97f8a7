// Attention for a few query rows, where reading the cache is the cost. Rows are used where they lie: each comes
// from memory once for its whole head group, and the KV heads of a position are read together, as they are stored.
//
// A tile is read as four streams, one through each of its quarters. Memory serves several streams much faster
// than one, and four rows at a time are also what fills the registers.
#pragma once

#include "cpu/simd/pages.h"
#include "cpu/simd/softmax.h"

namespace kvplug::cpu {
namespace {
namespace decode {

constexpr int kKeys = 64;
constexpr int kStreams = 4;
constexpr int kMostRows = kAccumulators / kStreams;
// How many rows ahead each stream prefetches. At a tile's end that is the next tile, and so the next block.
constexpr int kAhead = 2;

// A tile's keys in the order of reading, which is also the order of their scores.
struct Order {
  int count, quarter;

  Order(int64_t first, int64_t end) : count(int(smaller<int64_t>(kKeys, end - first))), quarter((count + 3) / 4) {}
  int slots() const { return kStreams * quarter; }
  int slot(int key) const { return key % quarter * kStreams + key / quarter; }
};

// Fills kKeys slots. Spare ones repeat the last row: they get no weight, but what lies past it could be NaN.
void locate_streams(const PagedRows& cache, int64_t first, int64_t end, const char** slots) {
  RowTile<kKeys> tile;
  tile.locate(cache, first, end);
  const Order order(first, end);
  for (int slot = 0; slot < kKeys; ++slot) {
    slots[slot] = tile.rows[smaller(slot % kStreams * order.quarter + slot / kStreams, tile.count - 1)];
  }
}

// One head of four cache rows, met by one group of query rows.
template <class T>
struct Visit {
  const char* const* slots;
  int size;
  int64_t head_start;                     // in bytes
  int64_t prefetch_start, prefetch_step;  // this group's share of the rows ahead, so that requests flow evenly

  // Calls body(d, row) for each vector of the head, where row(i) loads it from the i-th stream.
  template <class Body>
  KVPLUG_INLINE void sweep(Body body) const {
    constexpr int line = kLineBytes / sizeof(T);
    const T* rows[kStreams];
    const char* ahead[kStreams];
    KVPLUG_UNROLL for (int i = 0; i < kStreams; ++i) {
      rows[i] = reinterpret_cast<const T*>(slots[i] + head_start);
      ahead[i] = slots[kAhead * kStreams + i];
    }
    int64_t d = 0;
    for (int64_t at = head_start + prefetch_start; d + line <= size; d += line, at += prefetch_step) {
      KVPLUG_UNROLL for (int i = 0; i < kStreams; ++i) prefetch(ahead[i] + at);
      KVPLUG_UNROLL for (int v = 0; v < line; v += kLanes) {
        body(d + v, [&](int i) { return in_register(load(rows[i] + d + v)); });
      }
    }
    for (; d + kLanes <= size; d += kLanes) body(d, [&](int i) { return in_register(load(rows[i] + d)); });
    if (d < size) body(d, [&](int i) { return load_first(rows[i] + d, size - d); });
  }
};

// Calls step(visit, first slot, first row among all heads' rows, constant row count), in the order of memory.
template <class T, class Step>
KVPLUG_INLINE void walk_tile(const Pass& pass, const PagedRows& cache, const char* const* slots, int count, Step step) {
  const int heads = pass.heads, rows = pass.rows, size = cache.size;
  const int groups = (rows + kMostRows - 1) / kMostRows, group_rows = (rows + groups - 1) / groups;
  const int64_t head_bytes = cache.head_bytes, prefetch_step = (kLineBytes + groups - 1) / groups;
  const int64_t share = size * sizeof(T) / groups;
  for (int slot = 0; slot < count; slot += kStreams) {
    for (int head = 0; head < heads; ++head) {
      Visit<T> visit{slots + slot, size, head * head_bytes, 0, prefetch_step};
      for (int row = 0; row < rows; row += group_rows, visit.prefetch_start += share) {
        with_constant<kMostRows>(smaller(group_rows, rows - row),
                                 [&](auto constant) { step(visit, slot, int64_t(head * rows + row), constant); });
      }
    }
  }
}

// Scores the keys, or adds the share of their rotary parts.
template <class T, bool Rotary>
KVPLUG_KERNEL void score_tile(const Pass& pass, const char* const* keys, int count, float* scores) {
  const float* queries = pass.queries + (Rotary ? pass.keys.padded_size : 0);
  const int64_t stride = pass.keys.padded_size + pass.rotary.padded_size;
  const PagedRows& cache = Rotary ? pass.rotary : pass.keys;
  walk_tile<T>(pass, cache, keys, count, [=]<int Rows>(Visit<T> visit, int slot, int64_t row, Constant<Rows>) {
    Floats sums[Rows][kStreams] = {};
    visit.sweep([&](int64_t d, auto load_key) {
      Floats query[Rows];
      KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) query[r] = in_register(load(queries + (row + r) * stride + d));
      KVPLUG_UNROLL for (int i = 0; i < kStreams; ++i) {
        const Floats key = load_key(i);
        KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) sums[r][i] += query[r] * key;
      }
    });
    KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
      float* to = scores + (row + r) * kKeys + slot;
      write(to, Rotary ? read<Quad>(to) + lane_sums(sums[r]) : lane_sums(sums[r]));
    }
  });
}

template <class T>
KVPLUG_KERNEL void weigh_tile(const Pass& pass, const char* const* values, int count, const float* weights) {
  float* weighted = pass.weighted;
  const int64_t stride = pass.values.padded_size;
  walk_tile<T>(pass, pass.values, values, count, [=]<int Rows>(Visit<T> visit, int slot, int64_t row, Constant<Rows>) {
    Floats weight[Rows][kStreams];
    KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPLUG_UNROLL for (int i = 0; i < kStreams; ++i) weight[r][i] = splat(weights[(row + r) * kKeys + slot + i]);
    }
    visit.sweep([&](int64_t d, auto load_value) {
      Floats sums[Rows];
      KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) sums[r] = load(weighted + (row + r) * stride + d);
      KVPLUG_UNROLL for (int i = 0; i < kStreams; ++i) {
        const Floats value = load_value(i);
        KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) sums[r] += weight[r][i] * value;
      }
      KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) store(weighted + (row + r) * stride + d, sums[r]);
    });
  });
}

// Turns the tile's scores into weights under each row's running maximum. `sums` holds a vector a row.
void softmax_tile(const Pass& pass, int64_t first, Order order, float* scores, float* sums) {
  cap_scores(scores, pass.heads * pass.rows * kKeys, pass.softcap);
  for (int head = 0, at = 0; head < pass.heads; ++head) {
    for (int row = 0; row < pass.rows; ++row, ++at, scores += kKeys, sums += kLanes) {
      const auto hide = [&](int key) { scores[order.slot(key)] = kHidden; };
      for_unseen_keys(pass.masks[row], first, order.count, hide);
      for (int key = order.count; key < order.slots(); ++key) hide(key);
      fill(scores + order.slots(), kKeys - order.slots(), kHidden);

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

  // One list, so that prefetching runs on from the keys into the values, and from those into the next keys.
  const char* slots[4 * kKeys];
  const char **rotary = slots, **keys = rotary + kKeys, **values = keys + kKeys, **next_keys = values + kKeys;
  if (pass.begin < pass.end) locate_streams(pass.keys, pass.begin, pass.end, next_keys);
  for (int64_t first = pass.begin; first < pass.end; first += kKeys) {
    const Order order(first, pass.end);
    std::memcpy(keys, next_keys, kKeys * sizeof *keys);
    locate_streams(pass.values, first, pass.end, values);
    if (first + kKeys < pass.end) locate_streams(pass.keys, first + kKeys, pass.end, next_keys);
    with_type(pass.keys.type, [&]<class T>(T) { score_tile<T, false>(pass, keys, order.slots(), scores); });
    if (pass.rotary.size) {
      locate_streams(pass.rotary, first, pass.end, rotary);
      with_type(pass.rotary.type, [&]<class T>(T) { score_tile<T, true>(pass, rotary, order.slots(), scores); });
    }
    softmax_tile(pass, first, order, scores, sums);
    with_type(pass.values.type, [&]<class T>(T) { weigh_tile<T>(pass, values, order.slots(), scores); });
  }
  for (int row = 0; row < rows; ++row) pass.sums[row] = lane_sum(load(sums + row * kLanes));
}

}  // namespace decode
}  // namespace
}  // namespace kvplug::cpu
