// Tensor-core products of 16 x 16 blocks.
//
// In every fragment, lane l holds parts of rows l / 4 and l / 4 + 8, and of columns 2 * (l % 4) and the one after it,
// in each half of the block.
#pragma once

#include "attention/swizzle.cuh"
#include "elements.cuh"

// [half of the columns][upper row, upper row, lower row, lower row]
using Sums = float[2][4];

template <class T>
INLINE void multiply_add(Sums& sums, const u32 (&a)[4], const u32 (&b)[4]) {
#define MMA(type)                                                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                         \
      : "+f"(sums[half][0]), "+f"(sums[half][1]), "+f"(sums[half][2]), "+f"(sums[half][3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]))
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (kSame<T, float16>) {
      MMA("f16");
    } else {
      MMA("bf16");
    }
  }
#undef MMA
}

// A warp's view of rows of T in shared memory, as a source of fragments. Rows are padded to whole blocks.
//
// ldmatrix knows only 16-bit elements, so a lane gets four neighbouring 8-bit ones where the product expects two pairs.
// No data moves to mend that. Instead the query is stored in the matching order (query_pair), and the output's columns
// are sorted as they are written (value_column).
template <class T, int kSize>
struct Fragments {
  static constexpr int kBlocks = (kSize + 15) / 16, kBlockBytes = 16 * sizeof(T), kRowBytes = kBlocks * kBlockBytes;
  using Layout = Swizzled<kRowBytes>;

  Layout lane;

  static INLINE Fragments by_halves(int first_row) {
    return {Layout::at(first_row + lane_index() % 16, kQuantised<T> ? 0 : lane_index() / 16 * 16)};
  }

  static INLINE Fragments of_queries(int first_row) { return by_halves(first_row); }
  static INLINE Fragments of_values(int first_row) { return by_halves(first_row); }

  static INLINE Fragments of_keys(int first_row) {
    if constexpr (kQuantised<T>) return by_halves(first_row);
    return {Layout::at(first_row + lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2 * 16)};
  }

  INLINE void load(u32 (&to)[4], u32 tile, int row_block, int column_block) const {
    const u32 address = tile + lane.plus(16 * row_block, kBlockBytes * column_block);
    if constexpr (kQuantised<T>) {
      u32 bytes[2];
      load_matrices(bytes, address);
      to[0] = widen_pair<T, 0, 1>(bytes[0]), to[1] = widen_pair<T, 2, 3>(bytes[0]);
      to[2] = widen_pair<T, 0, 1>(bytes[1]), to[3] = widen_pair<T, 2, 3>(bytes[1]);
    } else {
      load_matrices(to, address);
    }
  }

  INLINE void load_transposed(u32 (&to)[4], u32 tile, int row_block, int column_block) const {
    const u32 address = tile + lane.plus(16 * row_block, kBlockBytes * column_block);
    if constexpr (kQuantised<T>) {
      u32 bytes[2];
      load_matrices_transposed(bytes, address);
      to[0] = widen_pair<T, 0, 2>(bytes[0]), to[1] = widen_pair<T, 0, 2>(bytes[1]);
      to[2] = widen_pair<T, 1, 3>(bytes[0]), to[3] = widen_pair<T, 1, 3>(bytes[1]);
    } else {
      load_matrices_transposed(to, address);
    }
  }

  // Where, among a block's eight pairs, a query's pair must be to meet its keys.
  static INLINE int query_pair(int pair) { return kQuantised<T> ? pair % 2 * 4 + pair / 2 : pair; }

  // The column of the values that this lane's sums[half][i] belongs to.
  static INLINE int value_column(int half, int i) {
    const int quarter = lane_index() % 4;
    return kQuantised<T> ? 4 * quarter + 2 * (i % 2) + half : 8 * half + 2 * quarter + i % 2;
  }
};
