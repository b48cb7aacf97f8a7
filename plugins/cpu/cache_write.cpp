#include "cpu/cache_write.h"

#include <cstring>

#include "cpu/aligned_buffer.h"

namespace kvplug::cpu {
namespace {

// A store waits for the line that it changes, and the hardware cannot guess the next block.
constexpr int64_t kAheadBytes = 8192;

void write_head(const Kernels& kernels, const TokenRows& source, const Cache& cache, int64_t token, int64_t slot,
                int64_t head, float* widened) {
  const float* values = reinterpret_cast<const float*>(source.row(token, head));
  if (source.type == cache.type) return void(std::memcpy(cache.row(slot, head), values, cache.head_bytes()));
  if (source.type != ElementType::float32) {
    kernels.widen(source.type, values, widened, cache.size, 1);
    values = widened;
  }
  kernels.narrow(cache.type, values, cache.row(slot, head), cache.size, cache.scale(head));
}

}  // namespace

void write_cache(const Runner& runner, const TokenRows& source, const Cache& cache, const int32_t* slots,
                 int64_t tokens) {
  runner.for_rows(tokens, cache.kv_heads * cache.size, [&](int64_t token, int64_t end) {
    thread_local AlignedBuffer buffer;
    float* widened = buffer.reserve(cache.size);
    const int64_t bytes = cache.head_bytes(), ahead = 1 + kAheadBytes / (cache.kv_heads * bytes);
    for (; token < end; ++token) {
      if (slots[token] < 0) continue;
      const int32_t later = token + ahead < tokens ? slots[token + ahead] : -1;
      for (int64_t head = 0; head < cache.kv_heads; ++head) {
        for (int64_t at = 0; later >= 0 && at < bytes; at += 64) __builtin_prefetch(cache.row(later, head) + at, 0, 2);
        write_head(runner.kernels, source, cache, token, slots[token], head, widened);
      }
    }
  });
}

}  // namespace kvplug::cpu
