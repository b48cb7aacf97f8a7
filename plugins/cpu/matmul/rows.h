// Rows in the form and the order in which the kernels multiply them.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/matmul/matrix.h"

namespace kvplug::cpu::matmul {

inline int64_t divide_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }

// Returns the arithmetic that serves all of these matrices.
const Arithmetic& arithmetic_for(const Kernels& kernels, std::span<const Matrix> matrices);

// A run of rows that starts with a tile.
struct Chunk {
  int64_t first, count;
};

class PreparedRows {
 public:
  // `memory` has room for `floats(arithmetic, count, size)`.
  PreparedRows(const Arithmetic& arithmetic, int64_t count, int64_t size, float* memory)
      : arithmetic_(arithmetic),
        count_(count),
        blocks_(divide_up(size, kBlock)),
        memory_(reinterpret_cast<char*>(memory)) {}

  static int64_t floats(const Arithmetic& arithmetic, int64_t count, int64_t size) {
    return count * divide_up(size, kBlock) * arithmetic.block_bytes / int64_t(sizeof(float));
  }

  int64_t count() const { return count_; }
  int64_t row_bytes() const { return blocks_ * arithmetic_.block_bytes; }

  void set(int64_t row, const float* values, int64_t size, Norm norm = {}) const;
  // Sets one block of each of a chunk's rows, from `values[chunk.count][kBlock]`.
  void set_block(Chunk chunk, int64_t index, const float* values) const;
  // Multiplies by one panel. `target` is that of the chunk's first row and the panel's first column, and has room for
  // `columns` results in a row.
  void multiply(Chunk chunk, const Matrix& matrix, int64_t panel, const Target& target, int64_t columns) const;

 private:
  int64_t height(int64_t tile_start) const { return std::min<int64_t>(arithmetic_.tile_rows, count_ - tile_start); }
  char* block(int64_t index) const { return memory_ + index * arithmetic_.block_bytes; }

  const Arithmetic& arithmetic_;
  int64_t count_, blocks_;
  char* memory_;
};

}  // namespace kvplug::cpu::matmul
