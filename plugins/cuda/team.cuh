// The threads that share a job: a whole block, or some of its warps.
#pragma once

#include "ptx.cuh"

struct WholeBlock {
  static INLINE u32 thread() { return threadIdx.x; }
  static INLINE u32 size() { return blockDim.x; }
  static INLINE void sync() { __syncthreads(); }
  static INLINE bool sync_any(bool vote) { return __syncthreads_or(vote); }
};

template <int kFirstWarp, int kWarps, int kBarrier>
struct SomeWarps {
  static INLINE u32 thread() { return thread_index() - 32 * kFirstWarp; }
  static INLINE u32 size() { return 32 * kWarps; }
  static INLINE void sync() { sync_warps<kWarps>(kBarrier); }

  static INLINE bool sync_any(bool vote) {
    u32 any;
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p;}"
                 : "=r"(any)
                 : "r"(u32{vote}), "n"(kBarrier), "n"(32 * kWarps)
                 : "memory");
    return any;
  }
};
