#include "cpu/matmul/rows.h"

#include <algorithm>

namespace kvplug::cpu::matmul {

const Arithmetic& arithmetic_for(const Kernels& kernels, std::span<const Matrix> matrices) {
  return std::ranges::all_of(matrices, &Matrix::takes_int8) ? kernels.integers : kernels.floats;
}

void PreparedRows::set(int64_t row, const float* values, int64_t size, Norm norm, int64_t first_block) const {
  const int64_t in_tile = row % arithmetic_.tile_rows, tile_start = row - in_tile;
  const int64_t height = std::min<int64_t>(arithmetic_.tile_rows, count_ - tile_start);
  const int64_t block = tile_start * blocks_ + first_block * height + in_tile;
  arithmetic_.prepare(values, size, norm, memory_ + block * arithmetic_.block_bytes, height);
}

void PreparedRows::multiply(Chunk chunk, const Matrix& matrix, int64_t panel, const Target& target,
                            int64_t columns) const {
  thread_local struct {
    AlignedBuffer packed, converted, results;
  } buffers;
  Product product{
      .format = matrix.format(),
      .panel = matrix.panel(panel, buffers.packed),
      .tiles = memory_ + chunk.first * row_bytes(),
      .rows = chunk.count,
      .target = target,
      .scratch = buffers.converted.reserve(blocks_ * kBlock * kPanel),
  };
  if (columns >= kPanel) return arithmetic_.multiply(product);

  // The kernels write whole panels.
  product.target = {buffers.results.reserve(chunk.count * kPanel), kPanel};
  arithmetic_.multiply(product);
  for (int64_t row = 0; row < chunk.count; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      float result = product.target.rows[row * kPanel + column];
      if (target.bias) result += target.bias[column];
      if (target.residual) result += target.residual[row * target.stride + column];
      target.rows[row * target.stride + column] = result;
    }
  }
}

}  // namespace kvplug::cpu::matmul
