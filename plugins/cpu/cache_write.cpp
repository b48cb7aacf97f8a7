#include "cpu/cache_write.h"

#include <cstring>

namespace kvplug::cpu {

void write_cache(const Runner& runner, const TokenRows& source, const Cache& cache, const int32_t* slots,
                 int64_t tokens) {
  const bool converts = source.type != cache.type;
  runner.for_rows(tokens, cache.kv_heads * cache.size, [&](int64_t first, int64_t end) {
    std::vector<float> values(converts ? cache.size : 0);
    for (int64_t token = first; token < end; ++token) {
      if (slots[token] < 0) continue;
      for (int64_t head = 0; head < cache.kv_heads; ++head) {
        if (converts) {
          runner.kernels.widen(source.type, source.row(token, head), values.data(), cache.size);
          runner.kernels.narrow(cache.type, values.data(), cache.row(slots[token], head), cache.size,
                                cache.scale(head));
        } else {
          std::memcpy(cache.row(slots[token], head), source.row(token, head), cache.head_bytes());
        }
      }
    }
  });
}

}  // namespace kvplug::cpu
