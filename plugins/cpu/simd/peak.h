// The peak FMA rate, with which benchmarks compare prefill.
#pragma once

#include "cpu/simd/vector.h"

namespace kvplug::cpu {
namespace {

// Independent chains that never leave the registers, and enough of them to fill every FMA pipe in every cycle.
int64_t multiply_add(int64_t flops) {
  constexpr int64_t round_flops = 2 * kAccumulators * kLanes;
  const int64_t rounds = (flops + round_flops - 1) / round_flops;
  volatile float opaque = 0;
  const Floats factor = splat(opaque);
  Floats chains[kAccumulators];
  KVPLUG_UNROLL for (int i = 0; i < kAccumulators; ++i) chains[i] = splat(opaque + i);
  _Pragma("GCC unroll 4") for (int64_t round = 0; round < rounds; ++round) {
    KVPLUG_UNROLL for (int i = 0; i < kAccumulators; ++i) chains[i] += chains[i] * factor;
  }
  KVPLUG_UNROLL for (int i = 0; i < kAccumulators; ++i) opaque = lane_sum(chains[i]);
  return rounds * round_flops;
}

}  // namespace
}  // namespace kvplug::cpu
