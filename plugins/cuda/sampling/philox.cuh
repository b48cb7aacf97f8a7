// Philox4x32-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3"). Its bits are a pure function of a key
// and a counter, so no state passes from one launch to the next.
#pragma once

#include "ptx.cuh"

struct RandomPair {
  u64 bits[2];
};

// The counter's first two words are `index` and `position`, and the others are 0.
INLINE RandomPair philox(u64 key, u32 index, u32 position) {
  u32 a = index, b = position, c = 0, d = 0;
  u32 key_low = key, key_high = key >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 from_a = u64{0xD2511F53} * a;
    const u64 from_c = u64{0xCD9E8D57} * c;
    a = u32(from_c >> 32) ^ b ^ key_low;
    b = u32(from_c);
    c = u32(from_a >> 32) ^ d ^ key_high;
    d = u32(from_a);
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return {u64{a} << 32 | b, u64{c} << 32 | d};
}

// An Exp(1) variate. The small ones decide whether an unlikely token wins, and log1p keeps their precision.
INLINE float exponential(u64 bits) { return -log1pf(-0x1p-64f * float(bits)); }
