// Buffers in shared memory that some warps fill and others use, each at its own pace.
#pragma once

#include "ptx.cuh"

struct Mbarrier {
  u64 state;

  INLINE void set_up(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  INLINE void arrive_as_warp() {
    __syncwarp();
    if (lane_index() == 0) arrive();
  }

  // The thread arrives when all the copies that it has started are done. It does not wait for that.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // For the end of the last phase of this parity. On a new barrier, an odd one is over already.
  INLINE void await(u32 parity) {
    asm volatile(
        "{.reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again;}" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Each side counts the turns that it has taken. That may wrap, since the number of stages is a power of two.
template <int kStages>
struct Ring {
  static_assert((kStages & (kStages - 1)) == 0);

  Mbarrier filled[kStages], emptied[kStages];

  INLINE void set_up(u32 arrivals_to_fill, u32 using_warps) {
#pragma unroll
    for (int i = 0; i < kStages; ++i) filled[i].set_up(arrivals_to_fill), emptied[i].set_up(using_warps);
  }

  // Both return the turn's stage.
  INLINE u32 await_empty(u32 turn) { return emptied[turn % kStages].await(~turn / kStages % 2), turn % kStages; }
  INLINE u32 await_full(u32 turn) { return filled[turn % kStages].await(turn / kStages % 2), turn % kStages; }

  INLINE Mbarrier& full(u32 turn) { return filled[turn % kStages]; }
  INLINE void release(u32 turn) { emptied[turn % kStages].arrive_as_warp(); }
};
