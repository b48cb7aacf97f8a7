// Fetching a row into the L1 cache ahead of its use.
#pragma once

#include <cstdint>

namespace kvplug::cpu {

// GCC drops a call that only prefetches, so these must always be inlined.
inline __attribute__((always_inline)) void prefetch_to_read(const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const char*>(from) + at);
}

inline __attribute__((always_inline)) void prefetch_to_write(void* to, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<char*>(to) + at, 1);
}

}  // namespace kvplug::cpu
