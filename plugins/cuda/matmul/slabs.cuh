// A warp's product of a tile of rows and 64 columns of a matrix, which it takes in slabs of up to 32 inputs.
//
// The weights are mma's first operand, so that rows come in eights and not in sixteens. mma does not care which input
// or column sits where, as long as its operands and its result agree. So lane l takes eight neighbouring inputs, from
// 8 * (l % 4), and eight neighbouring columns, from 8 * (l / 4). Such a patch is eight runs in either layout of the
// matrix, and goes from global memory straight to registers.
//
// A slab never crosses a block of scales. Its weights are multiplied as they are stored, and its sums are scaled.
#pragma once

#include "matmul/operands.cuh"

using Activation = ACTIVATION;
using Scale = SCALE;
using Operand = If<kSame<Activation, float16>, float16, bfloat16>;

constexpr bool kTransposed = TRANSPOSED;  // whether a matrix is [outputs, inputs]
constexpr bool kZeroPoints = ZERO_POINTS;
constexpr bool kAligned = ALIGNED;  // whether every run is whole or absent
constexpr int kTileRows = TILE_ROWS, kRowGroups = kTileRows / 8;
constexpr int kSlabInputs = 32, kWarpColumns = 64;

struct MatrixPointers {
  const void* weights;
  const void* scales;
  const void* zero_points;
};

struct MatrixShape {
  int outputs;
  int block_size;
  int blocks;
  int block_slabs;
};

// What one lane works on.
struct Lane {
  MatrixPointers matrix;
  MatrixShape shape;
  int inputs;
  int expert;
  int column;  // its first
  const Activation* activations;
  int rows[kRowGroups];  // of the activations: one in each group of eight, or -1
  int row_groups;        // that have any row

  INLINE int columns() const { return shape.outputs - column; }

  template <class T>
  INLINE Run<T> load_for_block(const void* array, int block) const {
    if constexpr (kTransposed)
      return Run<T>::gather(array, i64{column} * shape.blocks + block, shape.blocks, columns());
    return Run<T>::template load<kAligned>(array, (i64{expert} * shape.blocks + block) * shape.outputs + column,
                                           columns());
  }
};

// A lane's sums are [group of rows][pair of columns][2 * column + row], for rows 2 * (l % 4) and the next of a group.
using LaneSums = float[kRowGroups][kRun / 2][4];

template <class Weight>
struct BlockFactors {
  Run<Scale> scales;
  Run<Weight> zero_points;
};

// A lane's part of a slab.
template <class Weight>
struct Slab {
  Run<Weight> patch[kRun];
  Run<Activation> activations[kRowGroups];
  BlockFactors<Weight> factors;
  bool has_factors;

  // Loads zeros unless `exists`. The factors are only loaded where they change.
  INLINE void load(const Lane& lane, int index, bool exists, bool is_first) {
    const MatrixShape& shape = lane.shape;
    const int block = u32(index) / shape.block_slabs, in_block = index - block * shape.block_slabs;
    const int input = block * shape.block_size + in_block * kSlabInputs + lane_index() % 4 * kRun;
    const int inputs = exists ? min((block + 1) * shape.block_size, lane.inputs) - input : 0;

    const int pitch = kTransposed ? lane.inputs : shape.outputs;
    const i64 first =
        kTransposed ? i64{lane.column} * pitch + input : (i64{lane.expert} * lane.inputs + input) * pitch + lane.column;
    const int runs = kTransposed ? lane.columns() : inputs, count = kTransposed ? inputs : lane.columns();
    Run<Weight>::template load_patch<kAligned>(patch, lane.matrix.weights, first, pitch, runs, count);
#pragma unroll
    for (int group = 0; group < kRowGroups; ++group) {
      const int row = lane.rows[group];
      activations[group] =
          Run<Activation>::load<kAligned>(lane.activations, i64{row} * lane.inputs + input, row < 0 ? 0 : inputs);
    }
    has_factors = kScaled<Weight> && exists && (is_first || in_block == 0);
    factors = {};
    if (has_factors) {
      factors.scales = lane.load_for_block<Scale>(lane.matrix.scales, block);
      if constexpr (kZeroPoints) factors.zero_points = lane.load_for_block<Weight>(lane.matrix.zero_points, block);
    }
  }

  INLINE Field weight(int input, int column) const {
    return kTransposed ? patch[column].field(input) : patch[input].field(column);
  }

  INLINE void multiply(LaneSums& sums, const BlockFactors<Weight>& block, int row_groups) const {
    Terms<Operand, Activation> b[kRowGroups][kRun / 2];
#pragma unroll
    for (int group = 0; group < kRowGroups; ++group) {
      const Run<Activation>& row = activations[group];
#pragma unroll
      for (int i = 0; i < kRun / 2; ++i)
        b[group][i] = terms_of<Operand, Activation>(row.field(2 * i), row.field(2 * i + 1));
    }
#pragma unroll
    for (int pair = 0; pair < kRun / 2; ++pair) {
      Terms<Operand, Weight> a[2][kRun / 2];
      float scales[2];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int column = 2 * pair + side;
        const Field zero_point = kZeroPoints ? block.zero_points.field(column) : Field{};
        scales[side] = kScaled<Weight> ? block.scales.value(column) : 1;
#pragma unroll
        for (int i = 0; i < kRun / 2; ++i) {
          a[side][i] = terms_of<Operand, Weight>(weight(2 * i, column), weight(2 * i + 1, column), zero_point);
        }
      }
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        // Only float32 has enough products in a group to be worth a branch.
        if (kSame<Activation, float32> && group > 0 && group >= row_groups) continue;
        if constexpr (kSame<Weight, Activation> && kBits<Weight> == 16) {
          add_products(sums[group][pair], a, b[group]);
        } else {
          // Tensor cores truncate their sums, so float32 keeps those short too.
          float slab_sums[4] = {};
          add_products(slab_sums, a, b[group]);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[group][pair][i] += scales[i / 2] * slab_sums[i];
        }
      }
    }
  }

  // The smallest terms come first.
  static INLINE void add_products(float (&sums)[4], const Terms<Operand, Weight> (&a)[2][kRun / 2],
                                  const Terms<Operand, Activation> (&b)[kRun / 2]) {
#pragma unroll
    for (int s = kTerms<Operand, Weight> - 1; s >= 0; --s) {
#pragma unroll
      for (int t = kTerms<Operand, Activation> - 1; t >= 0; --t) {
#pragma unroll
        for (int i = 0; i < kRun / 2; i += 2) {
          multiply_add<Operand>(sums, a[0][i][s], a[1][i][s], a[0][i + 1][s], a[1][i + 1][s], b[i][t], b[i + 1][t]);
        }
      }
    }
  }
};

// Adds the products of slabs `first` to `end`.
template <class Weight>
INLINE void multiply_slabs(LaneSums& sums, const Lane& lane, int first, int end) {
  // With few rows memory binds, so a warp keeps up to 4 KiB of weights in flight, as far as its registers allow.
  constexpr bool kLoadsAhead = kAligned && !kTransposed && kRowGroups == 1 && kScaled<Weight>;
  constexpr bool kIsSmall = kBits<Weight> == 4 && kBits<Activation> == 16 && kBits<Scale> == 16;
  constexpr int kTogether = !kLoadsAhead ? 1 : kIsSmall ? 4 : 2;
  BlockFactors<Weight> factors{};
#pragma unroll 1
  for (int index = first; index < end; index += kTogether) {
    Slab<Weight> slabs[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) slabs[i].load(lane, index + i, index + i < end, index + i == first);
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (slabs[i].has_factors) factors = slabs[i].factors;
      if (index + i < end) slabs[i].multiply(sums, factors, lane.row_groups);
    }
  }
}
