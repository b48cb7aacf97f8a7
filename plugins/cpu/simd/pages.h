// Finding cache rows through the block table, and fetching them ahead of their use.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace kvplug::cpu {
namespace {

constexpr int kLineBytes = 64;
constexpr int kTileKeys = 128;  // at most

// The addresses of consecutive positions.
struct RowTile {
  // Those after `count` repeat the last, up to a multiple of 16: they get no weight, but what lies there could be NaN.
  const char* rows[kTileKeys];
  int count = 0;

  // Reads no table entry past `end`: those may hold anything.
  void locate(const PagedRows& cache, int64_t first, int64_t end) {
    count = int(larger<int64_t>(0, end - first));
    const int64_t step = cache.row_bytes;
    int64_t page = (cache.offset + first) / cache.block_size, row = (cache.offset + first) % cache.block_size;
    for (int i = 0; i < count; ++page, row = 0) {
      const char* at = cache.base + (cache.blocks[page] * cache.block_size + row) * step;
      for (const int stop = i + int(smaller<int64_t>(count - i, cache.block_size - row)); i < stop; ++i, at += step) {
        rows[i] = at;
      }
    }
    for (int i = count; i % 16; ++i) rows[i] = rows[count - 1];
  }
};

// Prefetches into L2, which can have more misses in flight than L1: on Zen 4 decode is a quarter faster for it. GCC
// drops a call that only prefetches, so such functions and lambdas must always be inlined.
KVPLUG_INLINE void prefetch(const char* line) { __builtin_prefetch(line, 0, 2); }

// On Zen 3, where the AVX2 kernels are tuned, that acts like a prefetch into L1: a line that comes early is evicted.
#if defined(KVPLUG_AVX2)
constexpr bool kPrefetchesToL1 = true;
#else
constexpr bool kPrefetchesToL1 = false;
#endif

// Prefetches a tile's rows into L2, a few lines at a time. The hardware cannot predict the next block, and prefetching
// all of it at once would stall the arithmetic that should hide the wait.
class Prefetcher {
 public:
  Prefetcher() = default;

  // The whole tile will have been prefetched after `steps` calls of step().
  Prefetcher(const RowTile& tile, int64_t row_bytes, int64_t steps)
      : row_(tile.rows),
        end_(tile.rows + tile.count),
        row_bytes_(row_bytes),
        step_bytes_(round_up((tile.count * round_up(row_bytes, kLineBytes) + steps - 1) / steps, kLineBytes)) {}

  KVPLUG_INLINE void step() {
    for (int64_t left = step_bytes_; left > 0 && row_ != end_;) {
      const int64_t start = offset_, stop = smaller(row_bytes_, offset_ + left);
      for (; offset_ < stop; offset_ += kLineBytes) prefetch(*row_ + offset_);
      left -= offset_ - start;
      if (offset_ >= row_bytes_) {
        ++row_;
        offset_ = 0;
      }
    }
  }

 private:
  const char* const* row_ = nullptr;
  const char* const* end_ = nullptr;
  int64_t row_bytes_ = 0, step_bytes_ = 0, offset_ = 0;
};

}  // namespace
}  // namespace kvplug::cpu
