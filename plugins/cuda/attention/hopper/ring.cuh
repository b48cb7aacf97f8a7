// A producer-consumer ring of buffers in shared memory, synchronised with mbarriers.
#pragma once

#include "ptx.cuh"

struct Mbarrier {
  u64 state;

  INLINE void init(u32 arrivals) {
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

  // Waits for the end of the last phase of this parity. On a new barrier, parity 1 has already ended.
  INLINE void wait(u32 parity) {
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

  INLINE void init(u32 arrivals_to_fill, u32 using_warps) {
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      filled[i].init(arrivals_to_fill);
      emptied[i].init(using_warps);
    }
  }

  // Both return the turn's stage.
  INLINE u32 wait_empty(u32 turn) {
    emptied[turn % kStages].wait(~turn / kStages % 2);
    return turn % kStages;
  }

  INLINE u32 wait_full(u32 turn) {
    filled[turn % kStages].wait(turn / kStages % 2);
    return turn % kStages;
  }

  INLINE Mbarrier& full(u32 turn) { return filled[turn % kStages]; }
  INLINE void release(u32 turn) { emptied[turn % kStages].arrive_as_warp(); }
};
