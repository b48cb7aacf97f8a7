// Finding cache rows through the block table, and fetching them ahead of their use.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace kvplug::cpu {
namespace {

constexpr int kLineBytes = 64;

// The addresses of up to Capacity consecutive positions.
template <int Capacity>
struct RowTile {
  const char* rows[Capacity];
  int count = 0;

  // Reads no table entry past `end`: those may hold anything.
  void locate(const PagedRows& cache, int64_t first, int64_t end) {
    count = int(larger<int64_t>(0, smaller<int64_t>(Capacity, end - first)));
    int64_t page = (cache.offset + first) / cache.block_size, row = (cache.offset + first) % cache.block_size;
    for (int i = 0; i < count; ++page, row = 0) {
      const char* block = cache.base + cache.blocks[page] * cache.block_size * cache.row_bytes;
      for (; i < count && row < cache.block_size; ++i, ++row) rows[i] = block + row * cache.row_bytes;
    }
  }
};

// Into the L2 cache: rows a page apart would evict each other from L1 before their use.
KVPLUG_INLINE void prefetch(const char* line) { __builtin_prefetch(line, 0, 2); }

KVPLUG_INLINE void prefetch_row(const char* row, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(row + at);
}

// Walks a tile's rows a few lines at a time. The hardware cannot guess the next block, and asking for all of it at
// once would stall the arithmetic that should hide the wait.
class Prefetcher {
 public:
  Prefetcher() = default;

  // The whole tile will have been asked for after `steps` calls of step().
  template <int Capacity>
  Prefetcher(const RowTile<Capacity>& tile, int64_t row_bytes, int64_t steps)
      : row_(tile.rows),
        end_(tile.rows + tile.count),
        row_bytes_(row_bytes),
        step_bytes_(round_up((tile.count * round_up(row_bytes, kLineBytes) + steps - 1) / steps, kLineBytes)) {}

  KVPLUG_INLINE void step() {
    for (int64_t left = step_bytes_; left > 0 && row_ != end_;) {
      const int64_t start = offset_, stop = smaller(row_bytes_, offset_ + left);
      for (; offset_ < stop; offset_ += kLineBytes) prefetch(*row_ + offset_);
      left -= offset_ - start;
      if (offset_ >= row_bytes_) ++row_, offset_ = 0;
    }
  }

 private:
  const char* const* row_ = nullptr;
  const char* const* end_ = nullptr;
  int64_t row_bytes_ = 0, step_bytes_ = 0, offset_ = 0;
};

}  // namespace
}  // namespace kvplug::cpu
