// Prefill on Hopper, in the manner of FlashAttention-3. Two consumer warpgroups have 64 rows each. A warpgroup's
// softmax overlaps both its own matmul of the previous tile and the other warpgroup's matmuls.
#include "attention/hopper/roles.cuh"

static_assert(sizeof(Stages) <= SHARED_BYTES);

// Ping-pong scheduling: the warpgroups start their matmuls in turn. Otherwise they would fall into step, and leave the
// tensor cores idle together.
INLINE void wait_for_turn(int group) { sync_warps<kConsumerWarps>(kFirstTurnBarrier + group); }

INLINE void pass_turn(int group) {
  asm volatile("bar.arrive %0, %1;" ::"r"(kFirstTurnBarrier + 1 - group), "n"(32 * kConsumerWarps) : "memory");
}

INLINE void attend(Consumer& consumer, Turns& turns) {
  Stages& stages = consumer.stages;
  const auto softmax_step = [&](int key_tile) {
    stages.key_ring.release(turns.keys);
    consumer.update_maxima(key_tile);
    for_each_key_block([&](int i) { consumer.exponentiate(i); });
    fence_registers(consumer.scores);
    // Without a branch here, the assembler moves the wait for the outputs ahead of the exponentials.
    if (key_tile == consumer.key_tiles - 1) stages.query_ring.release(turns.queries++);
  };
  const auto pack_weights = [&] { for_each_key_block([&](int i) { consumer.pack_weights(i); }); };

  stages.query_ring.wait_full(turns.queries);
  const u32 first_stage = consumer.wait_for_copy(stages.key_ring, turns.keys);
  if (consumer.group == 1) wait_for_turn(1);
  consumer.start_scores(first_stage);
  pass_turn(consumer.group);
  wgmma_wait<0>(consumer.scores);
  softmax_step(0);
  pack_weights();

  for (int key_tile = 1; key_tile < consumer.key_tiles; ++key_tile) {
    const u32 previous = turns.keys++;
    const u32 stage = consumer.wait_for_copy(stages.key_ring, turns.keys);
    wait_for_turn(consumer.group);
    consumer.start_scores(stage);
    consumer.start_outputs(consumer.wait_for_copy(stages.value_ring, previous));
    pass_turn(consumer.group);
    wgmma_wait<1>(consumer.scores);
    softmax_step(key_tile);
    consumer.wait_for_outputs();
    stages.value_ring.release(previous);
    pack_weights();
    consumer.softmax.rescale(consumer.corrections);
  }

  const u32 last_stage = consumer.wait_for_copy(stages.value_ring, turns.keys);
  if (consumer.group == 0) wait_for_turn(0);  // so that no turn is left over
  consumer.start_outputs(last_stage);
  consumer.wait_for_outputs();
  stages.value_ring.release(turns.keys++);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) wgmma_attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) Stages stages[];
  run_warp_specialised(p, *stages, attend);
}
