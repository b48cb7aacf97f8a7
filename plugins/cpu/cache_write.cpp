#include "cpu/cache_write.h"

#include <cstring>

#include "cpu/aligned_buffer.h"

namespace kvplug::cpu {
namespace {

// How far ahead to prefetch. A store waits for its cache line, and the hardware cannot predict the next block.
constexpr int64_t kAheadBytes = 8192;

void write_head(const Kernels& kernels, const TokenRows& source, const Cache& cache, int64_t token, int64_t slot,
                int64_t head, float* as_float32) {
  const float* values = reinterpret_cast<const float*>(source.row(token, head));
  if (source.type == cache.type) {
    std::memcpy(cache.row(slot, head), values, cache.head_bytes());
    return;
  }
  if (source.type != ElementType::float32) {
    kernels.upcast(source.type, values, as_float32, cache.size, 1);
    values = as_float32;
  }
  kernels.downcast(cache.type, values, cache.row(slot, head), cache.size, cache.scale(head));
}

}  // namespace

void write_tokens(const Kernels& kernels, const TokenRows& source, const Cache& cache, const int32_t* slots,
                  int64_t tokens, int64_t first, int64_t end) {
  thread_local AlignedBuffer buffer;
  float* as_float32 = buffer.reserve(cache.size);
  const int64_t bytes = cache.head_bytes();
  const int64_t ahead = 1 + kAheadBytes / (cache.kv_heads * bytes);
  for (int64_t token = first; token < end; ++token) {
    if (slots[token] < 0) continue;
    const int32_t later = token + ahead < tokens ? slots[token + ahead] : -1;
    for (int64_t head = 0; head < cache.kv_heads; ++head) {
      for (int64_t at = 0; later >= 0 && at < bytes; at += 64) __builtin_prefetch(cache.row(later, head) + at, 0, 2);
      write_head(kernels, source, cache, token, slots[token], head, as_float32);
    }
  }
}

void write_cache(const Executor& executor, const TokenRows& source, const Cache& cache, const int32_t* slots,
                 int64_t tokens) {
  executor.for_rows(tokens, cache.kv_heads * cache.size, [&](int64_t first, int64_t end) {
    write_tokens(executor.kernels, source, cache, slots, tokens, first, end);
  });
}

}  // namespace kvplug::cpu
