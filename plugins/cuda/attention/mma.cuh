// Tensor-core matmuls (mma.sync) of 16 x 16 blocks.
//
// In every fragment, lane l holds parts of rows l / 4 and l / 4 + 8, and of columns 2 * (l % 4) and the one after it,
// in each half of the block.
#pragma once

#include "attention/swizzle.cuh"
#include "elements.cuh"

// [half of the columns][upper row, upper row, lower row, lower row]
using Sums = float[2][4];

// Two fp8 values. Taken for one element, they have the fragments of the 16-bit types, at twice the depth.
struct float8_pair {
  u16 bits;
};

template <class T>
INLINE void multiply_add(Sums& sums, const u32 (&a)[4], const u32 (&b)[4]) {
#define MMA(shape, type)                                                                   \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                              \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                         \
      : "+f"(sums[half][0]), "+f"(sums[half][1]), "+f"(sums[half][2]), "+f"(sums[half][3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]))
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (kSame<T, float16>) {
      MMA("m16n8k16", "f16");
    } else if constexpr (kSame<T, bfloat16>) {
      MMA("m16n8k16", "bf16");
    } else {
      MMA("m16n8k32", "e4m3");
    }
  }
#undef MMA
}

// A warp's view of rows of T in shared memory, as a source of fragments. Rows are padded to whole blocks.
//
// ldmatrix knows only 16-bit elements, so a lane gets four neighbouring 8-bit ones where mma expects two pairs. Instead
// of shuffling them, we store the query in the matching order (query_pair), and sort the output's columns as they are
// written (store_outputs).
template <class T, int kSize>
struct Fragments {
  static constexpr int kBlocks = (kSize + 15) / 16, kBlockBytes = 16 * sizeof(T), kRowBytes = kBlocks * kBlockBytes;
  using Layout = Swizzled<kRowBytes>;

  Layout lane;

  // Blocks count from `first_row` and from the column block `first_block`, whose bits no later block may share.
  static INLINE Fragments by_halves(int first_row, int first_block) {
    const int byte = first_block * kBlockBytes + (kQuantised<T> ? 0 : lane_index() / 16 * 16);
    return {Layout::at(first_row + lane_index() % 16, byte)};
  }

  static INLINE Fragments of_queries(int first_row, int first_block) { return by_halves(first_row, first_block); }
  static INLINE Fragments of_values(int first_row, int first_block) { return by_halves(first_row, first_block); }

  static INLINE Fragments of_keys(int first_row, int first_block) {
    if constexpr (kQuantised<T>) return by_halves(first_row, first_block);
    const int byte = first_block * kBlockBytes + lane_index() / 8 % 2 * 16;
    return {Layout::at(first_row + lane_index() % 8 + lane_index() / 16 * 8, byte)};
  }

  INLINE u32 address(u32 tile, int row_block, int column_block) const {
    return tile + lane.plus(16 * row_block, kBlockBytes * column_block);
  }

  INLINE void load_keys(u32 (&to)[4], u32 tile, int row_block, int column_block) const {
    if constexpr (kQuantised<T>) {
      u32 bytes[2];
      load_matrices(bytes, address(tile, row_block, column_block));
      to[0] = widen_pair<T, 0, 1>(bytes[0]);
      to[1] = widen_pair<T, 2, 3>(bytes[0]);
      to[2] = widen_pair<T, 0, 1>(bytes[1]);
      to[3] = widen_pair<T, 2, 3>(bytes[1]);
    } else {
      load_matrices(to, address(tile, row_block, column_block));
    }
  }

  // An 8-bit query is permuted just as its keys are, so the two match without reordering.
  INLINE void load_queries(u32 (&to)[4], u32 tile, int row_block, int column_block) const {
    u32 as_keys[4];
    load_keys(as_keys, tile, row_block, column_block);
    to[0] = as_keys[0];
    to[1] = as_keys[kQuantised<T> ? 2 : 1];
    to[2] = as_keys[kQuantised<T> ? 1 : 2];
    to[3] = as_keys[3];
  }

  INLINE void load_values(u32 (&to)[4], u32 tile, int row_block, int column_block) const {
    if constexpr (kQuantised<T>) {
      u32 bytes[2];
      load_matrices_transposed(bytes, address(tile, row_block, column_block));
      to[0] = widen_pair<T, 0, 2>(bytes[0]);
      to[1] = widen_pair<T, 0, 2>(bytes[1]);
      to[2] = widen_pair<T, 1, 3>(bytes[0]);
      to[3] = widen_pair<T, 1, 3>(bytes[1]);
    } else {
      load_matrices_transposed(to, address(tile, row_block, column_block));
    }
  }

  // Where, among a block's eight pairs, a query's pair must be to meet its keys.
  static INLINE int query_pair(int pair) { return kQuantised<T> ? pair % 2 * 4 + pair / 2 : pair; }

  // Stores this lane's part of one row of a block of outputs, in the order of the values' columns.
  static INLINE void store_outputs(u32 block, const Sums& sums, int lower) {
    const float *left = sums[0] + 2 * lower, *right = sums[1] + 2 * lower;
    if constexpr (kQuantised<T>) {
      store_shared(block + lane_index() % 4 * 16, left[0], right[0], left[1], right[1]);
    } else {
      store_shared(block + lane_index() % 4 * 8, left[0], left[1]);
      store_shared(block + lane_index() % 4 * 8 + 32, right[0], right[1]);
    }
  }
};
