// Merging partial softmax results into the output: first across a block's warps, then across a tile's split-K results.
#pragma once

#include "attention/params.cuh"
#include "attention/tile.cuh"

// The running maximum starts here and not at -inf, so that a row that has seen no key needs no special case.
constexpr float kLowestScore = -3.402823466e38f;

// Returns the value that the softmax sums start from, and acts as a barrier. If any thread has found a bad index it is
// NaN, which survives every merge.
INLINE float initial_sum(bool found_bad_index) { return __syncthreads_or(found_bad_index) ? not_a_number() : 0; }

// Some columns of a row, before the division by the sum of the weights.
template <int kCount>
struct Partial {
  float row_max = kLowestScore, sum = 0;
  Vector<float, kCount> output{};

  INLINE void add(float2 max_and_sum, const Vector<float, kCount>& other) {
    const float new_max = fmaxf(row_max, max_and_sum.x);
    const float own_weight = fast_exp2(row_max - new_max), other_weight = fast_exp2(max_and_sum.x - new_max);
    row_max = new_max;
    sum = sum * own_weight + max_and_sum.y * other_weight;
#pragma unroll
    for (int i = 0; i < kCount; ++i) output[i] = output[i] * own_weight + other[i] * other_weight;
  }
};

// `count` partial results for each row of a tile, in shared or global memory.
struct Partials {
  float2* sums;    // [count][rows]
  float* outputs;  // [count][rows][pitch]
  int count, rows, pitch;

  // Merges a row's results, always in the same order, so that the output repeats bit for bit.
  template <int kCount>
  INLINE Partial<kCount> merged(int row, int column, int first = 0, int stride = 1) const {
    Partial<kCount> whole;
#pragma unroll 8
    for (int i = first; i < count; i += stride) {
      const int at = i * rows + row;
      whole.add(sums[at], Vector<float, kCount>::load(outputs + at * pitch + column));
    }
    return whole;
  }

  // Only the row's last columns store its sums, since by then no merge into the same place still needs the old ones.
  template <int kCount>
  INLINE void store(int i, int row, int column, const Partial<kCount>& partial) const {
    const int at = i * rows + row;
    partial.output.store(outputs + at * pitch + column);
    if (column + kCount == pitch) sums[at] = {partial.row_max, partial.sum};
  }

  // Returns every `stride`-th result from `first` on, up to `limit` of them.
  INLINE Partials every(int stride, int first, int limit) const {
    const int members = min(limit, ceil_div(count - first, stride));
    return {sums + first * rows, outputs + first * rows * pitch, members, stride * rows, pitch};
  }
};

INLINE int first_split(const Params& p, const Tile& tile) {
  return tile.first_partial * p.step.kv_heads + tile.kv_head * tile.splits;
}

INLINE Partials split_results(const Params& p, const Tile& tile, int tile_rows, int value_size) {
  const i64 first_row = i64{first_split(p, tile)} * tile_rows;
  return {p.split_sums + first_row, p.split_outputs + first_row * value_size, tile.splits, tile_rows, value_size};
}

// Where a row of the output goes, and what turns its weighted sums into it.
struct OutputRow {
  Output* to;
  float factor;
  bool is_empty;

  INLINE OutputRow(const Params& p, const Tile& tile, int row, float row_max, float sum, bool writes_lse) {
    const int head = tile.head(p.step, row);
    Partial<1> whole{row_max, sum, {1}};
    // The sink joins here, after the merge: inside a split it would be counted once for each split.
    if (p.has_sinks && tile.kind == Kind::kSequence) whole.add({p.head_values.at(p.head_values.sinks, head), 1}, {});
    factor = p.head_values.at(p.head_values.v_scales, tile.kv_head) / whole.sum * whole.output[0];
    is_empty = whole.sum == 0;
    const i64 at = i64{tile.token(p.step, row)} * p.step.kv_heads * p.step.group + head;
    to = p.output + at * p.value_size;
    if (p.lse && writes_lse) p.lse[at] = (whole.row_max + log2f(whole.sum)) * 0.6931471805599453f;
  }

  template <int kCount>
  INLINE void write(int column, const Vector<float, kCount>& sums) const {
    Vector<Output, kCount> output;
#pragma unroll
    for (int i = 0; i < kCount; ++i) output[i] = from_float<Output>(is_empty ? 0 : sums[i] * factor);
    output.store(to + column);
  }
};

template <int kCount>
INLINE void write_output(const Params& p, const Tile& tile, int row, int column, const Partial<kCount>& whole) {
  OutputRow(p, tile, row, whole.row_max, whole.sum, column == 0).write(column, whole.output);
}

// Merges a tile's splits as a tree. The last block of a group to arrive merges that group, so no block waits for
// another, and then represents it at the next level. With few KV heads a long sequence has hundreds of splits, which
// one block would be too slow to merge.
template <int kCount, class Team = WholeBlock>
INLINE void merge_splits_in_groups(const Params& p, const Tile& tile, const Partials& splits) {
  if (kLatent || p.merges_later) return;
  const u32 row_vectors = splits.pitch / kCount, vectors = tile.rows * row_vectors;
#pragma unroll 1
  for (int stride = 1; stride < tile.splits; stride *= kMergedTogether) {
    const int span = stride * kMergedTogether;
    const int first = tile.split & -span;
    const Partials group = splits.every(stride, first, kMergedTogether);
    if (group.count == 1) continue;
    Team::sync();
    // A group uses the semaphore of its second member, which is second in no other group.
    u32* semaphore = p.counters->semaphores() + first_split(p, tile) + first + stride;
    if (!Team::sync_any(Team::thread() == 0 && arrive(semaphore) == group.count - 1)) return;
    for (u32 i = Team::thread(); i - Team::thread() < vectors; i += Team::size()) {
      const int row = i / row_vectors, column = i % row_vectors * kCount;
      Partial<kCount> merged;
      if (i < vectors) merged = group.merged<kCount>(row, column);
      if (span < tile.splits) {
        Team::sync();
        if (i < vectors) group.store(0, row, column, merged);
      } else if (i < vectors) {
        write_output(p, tile, row, column, merged);
      }
    }
  }
}

// Merges the warps' results, and writes the output or this split's result. The whole block calls it, after a barrier
// that makes `own` visible.
template <int kCount>
INLINE void finish(const Params& p, const Tile& tile, const Partials& own, int value_size) {
  const u32 row_vectors = value_size / kCount, vectors = tile.rows * row_vectors;
  const Partials splits = split_results(p, tile, own.rows, value_size);

  for (u32 i = threadIdx.x; i < vectors; i += blockDim.x) {
    const int row = i / row_vectors, column = i % row_vectors * kCount;
    const Partial<kCount> partial = own.merged<kCount>(row, column);
    if (tile.splits == 1) {
      write_output(p, tile, row, column, partial);
    } else {
      splits.store(tile.split, row, column, partial);
    }
  }
  merge_splits_in_groups<kCount>(p, tile, splits);
}
