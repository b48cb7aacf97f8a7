// Warp specialisation: one producer and two consumer warpgroups go through the same work items, each at its own pace.
#pragma once

#include "attention/hopper/consumer.cuh"
#include "attention/hopper/producer.cuh"

// Every thread starts with 168 registers. If the consumers asked for more than the producer gives up, setmaxnreg would
// hang.
constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;
static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 3 * 168);

// Calls attend(consumer, turns) on both consumer warpgroups, for each item that has keys.
template <class Attend>
INLINE void run_warp_specialised(const Params& p, Stages& stages, Attend attend) {
  if (threadIdx.x == 0) stages.init();
  __syncthreads();
  follow_previous_launch();
  const int group = uniform(threadIdx.x / kGroupThreads) - 1;
  if (group < 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    return Producer{p, stages}.run();
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
  for (Turns turns;; stages.assignment_ring.release(turns.assignments++)) {
    const Assignment& assignment = stages.assignments[stages.assignment_ring.wait_full(turns.assignments)];
    if (Kind(uniform(int(assignment.tile.kind))) == Kind::kUnused) return;
    Consumer consumer(p, stages, assignment, group);
    if (consumer.key_tiles) attend(consumer, turns);
    consumer.finish();
  }
}
