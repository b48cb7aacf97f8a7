// The matrix product of linear attention's prefill, whose right side and result are a few vectors wide.
#pragma once

#include "cpu/simd/matmul.h"

namespace kvplug::cpu::recurrent {
namespace {

// result = kept * result + left @ right
struct Product {
  const float* left;  // [rows][depth]
  int64_t left_stride;
  const float* right;  // [depth][width]
  float* result;       // [rows][width]
  int rows, depth;
  const float* kept;  // null: the result's old contents are not read
};

template <int M, int N>
KVPLUG_KERNEL void multiply_tiles(const Product product, int first_row, int end_row) {
  for (int row = first_row; row < end_row; row += M) {
    const float* left = product.left + row * product.left_stride;
    float* result = product.result + row * N * kLanes;
    Floats sums[M][N];
    KVPLUG_UNROLL for (int i = 0; i < M; ++i) {
      KVPLUG_UNROLL for (int v = 0; v < N; ++v) {
        sums[i][v] = product.kept ? load(result + (i * N + v) * kLanes) * *product.kept : Floats{};
      }
    }
    KVPLUG_ROLLED for (int d = 0; d < product.depth; ++d) {
      outer_product<float>(
          sums, [&](int i) { return splat(left[i * product.left_stride + d]); },
          [&](int v) { return load(product.right + (d * N + v) * kLanes); });
    }
    KVPLUG_UNROLL for (int i = 0; i < M; ++i) {
      KVPLUG_UNROLL for (int v = 0; v < N; ++v) store(result + (i * N + v) * kLanes, sums[i][v]);
    }
  }
}

template <int Width>
void multiply(const Product& product) {
  constexpr int vectors = Width / kLanes;
  constexpr int tile_rows = smaller(kAccumulators / vectors, 8);
  const int whole = product.rows / tile_rows * tile_rows;
  multiply_tiles<tile_rows, vectors>(product, 0, whole);
  if (whole == product.rows) return;
  with_constant<tile_rows - 1>(product.rows - whole,
                               [&]<int M>(Constant<M>) { multiply_tiles<M, vectors>(product, whole, product.rows); });
}

}  // namespace
}  // namespace kvplug::cpu::recurrent
