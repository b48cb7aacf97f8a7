// Finding the largest, the k-th largest and the sum of a row's values with a whole block. Everything is done on
// integers, so no result depends on the order in which threads combine theirs.
#pragma once

#include "ptx.cuh"

// An integer that sorts as the float does. The two zeros are equal, and a NaN is above everything.
INLINE u32 sort_key(float value) {
  const u32 bits = value == 0 ? 0 : __float_as_uint(value);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000;
}

INLINE float value_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// A value with its token. The maximum of several is the largest value, and among equals the first token.
INLINE u64 entry(float value, u32 token) { return u64{sort_key(value)} << 32 | ~token; }
INLINE u32 token_of(u64 entry) { return ~u32(entry); }
INLINE float entry_value(u64 entry) { return value_of(entry >> 32); }

// Every thread gets the result. 0 must leave a value as it is under `combine`.
template <class Combine>
INLINE u64 block_reduce(u64 value, u64 (&of_warps)[32], Combine combine) {
  const auto over_warp = [&](u64 own) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) own = combine(own, __shfl_xor_sync(kAllLanes, own, distance));
    return own;
  };
  value = over_warp(value);
  if (lane_index() == 0) of_warps[warp_index()] = value;
  __syncthreads();
  value = lane_index() < blockDim.x / 32 ? of_warps[lane_index()] : 0;
  __syncthreads();
  return over_warp(value);
}

INLINE u64 block_max(u64 value) {
  __shared__ u64 of_warps[32];
  return block_reduce(value, of_warps, [](u64 a, u64 b) { return max(a, b); });
}

INLINE u64 block_sum(u64 value) {
  __shared__ u64 of_warps[32];
  return block_reduce(value, of_warps, [](u64 a, u64 b) { return a + b; });
}

// Calls `visit(value, token)` for this thread's share of a row.
template <class Visit>
INLINE void for_each(const float* row, u32 size, Visit visit) {
#pragma unroll 4
  for (u32 token = threadIdx.x; token < size; token += blockDim.x) visit(__ldg(row + token), token);
}

struct KthLargest {
  float value;
  u32 copies;  // how many of the k largest equal it
};

// Radix select, a byte of the sort key in each pass. `k` is from 1 to `size`.
INLINE KthLargest kth_largest(const float* row, u32 size, u32 k) {
  constexpr u32 kBins = 256, kLaneBins = kBins / 32;
  __shared__ u32 counts[kBins];
  u32 prefix = 0, known_bits = 0;
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    for (u32 bin = threadIdx.x; bin < kBins; bin += blockDim.x) counts[bin] = 0;
    __syncthreads();
    for_each(row, size, [&](float value, u32) {
      const u32 key = sort_key(value);
      if ((key & known_bits) == prefix) atomicAdd(&counts[key >> shift & 0xff], 1);
    });
    __syncthreads();

    // Every warp finds the bin for itself. Lane 0 has the highest bins.
    u32 bin = kBins - 1 - lane_index() * kLaneBins;
    u32 own = 0;
#pragma unroll
    for (u32 step = 0; step < kLaneBins; ++step) own += counts[bin - step];
    u32 through_own = own;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_up_sync(kAllLanes, through_own, distance);
      if (lane_index() >= distance) through_own += earlier;
    }
    const u32 owner = __popc(__ballot_sync(kAllLanes, through_own < k));
    bin = __shfl_sync(kAllLanes, bin, owner);
    k -= __shfl_sync(kAllLanes, through_own - own, owner);
    for (; counts[bin] < k; --bin) k -= counts[bin];
    prefix |= bin << shift;
    known_bits |= 0xffu << shift;
    __syncthreads();
  }
  return {value_of(prefix), k};
}
