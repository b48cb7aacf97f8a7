#include "cpu/matmul/rows.h"

#include <algorithm>

namespace kvplug::cpu::matmul {

const Arithmetic& arithmetic_for(const Kernels& kernels, std::span<const Matrix> matrices) {
  return std::ranges::all_of(matrices, &Matrix::takes_int8) ? kernels.integers : kernels.floats;
}

void PreparedRows::set(int64_t row, const float* values, int64_t size, Norm norm) const {
  const int64_t in_tile = row % arithmetic_.tile_rows, tile_start = row - in_tile;
  arithmetic_.prepare(values, size, norm, block(tile_start * blocks_ + in_tile), height(tile_start));
}

void PreparedRows::set_block(Chunk chunk, int64_t index, const float* values) const {
  for (int64_t row = chunk.first; row < chunk.first + chunk.count; row += arithmetic_.tile_rows) {
    // A tile's rows lie side by side, like the blocks of one long row.
    const int64_t rows = height(row);
    arithmetic_.prepare(values, rows * kBlock, {}, block(row * blocks_ + index * rows), 1);
    values += rows * kBlock;
  }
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
