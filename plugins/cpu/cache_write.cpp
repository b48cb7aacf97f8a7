#include "cpu/cache_write.h"

#include <cstring>

#include "cpu/aligned_buffer.h"

namespace kvplug::cpu {
namespace {

void convert_token(const Kernels& kernels, const TokenRows& source, const Cache& cache, int64_t token, int64_t slot,
                   float* widened) {
  for (int64_t head = 0; head < cache.kv_heads; ++head) {
    const float* values = reinterpret_cast<const float*>(source.row(token, head));
    if (source.type != ElementType::float32) {
      kernels.widen(source.type, values, widened, cache.size, 1);
      values = widened;
    }
    kernels.narrow(cache.type, values, cache.row(slot, head), cache.size, cache.scale(head));
  }
}

// Copies as many tokens as lie in one piece on both sides, and returns their number. A long copy is the faster kind,
// since it need not read the lines that it replaces.
int64_t copy_tokens(const TokenRows& source, const Cache& cache, const int32_t* slots, int64_t first, int64_t end) {
  if (source.head_stride != cache.size) {
    for (int64_t head = 0; head < cache.kv_heads; ++head) {
      std::memcpy(cache.row(slots[first], head), source.row(first, head), cache.head_bytes());
    }
    return 1;
  }
  int64_t count = 1;
  if (source.token_stride == cache.kv_heads * cache.size) {
    while (first + count < end && slots[first + count] == slots[first] + count) ++count;
  }
  std::memcpy(cache.row(slots[first], 0), source.row(first, 0), count * cache.kv_heads * cache.head_bytes());
  return count;
}

}  // namespace

void write_cache(const Runner& runner, const TokenRows& source, const Cache& cache, const int32_t* slots,
                 int64_t tokens) {
  runner.for_rows(tokens, cache.kv_heads * cache.size, [&](int64_t token, int64_t end) {
    thread_local AlignedBuffer widened;
    while (token < end) {
      if (slots[token] < 0) {
        ++token;
      } else if (source.type == cache.type) {
        token += copy_tokens(source, cache, slots, token, end);
      } else {
        convert_token(runner.kernels, source, cache, token, slots[token], widened.reserve(cache.size));
        ++token;
      }
    }
  });
}

}  // namespace kvplug::cpu
