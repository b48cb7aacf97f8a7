#pragma once

#include <cstdint>

namespace kvplug::cpu {

// Reads every cache line of a buffer as fast as one core can. Benchmarks compare decode with this bandwidth.
inline uint64_t read_memory(const uint64_t* words, int64_t count) {
  constexpr int64_t streams = 8, line = 8;
  const int64_t part = count / streams;
  uint64_t sum = 0;
  for (int64_t i = 0; i < part; i += line) {
    for (int64_t stream = 0; stream < streams; ++stream) sum += words[stream * part + i];
  }
  return sum;
}

}  // namespace kvplug::cpu
