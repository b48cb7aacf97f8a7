// Prefill on Hopper, in the manner of FlashAttention-3. Two warpgroups have 64 rows each, and hide their softmax twice
// over: behind their own product of the tile before, and behind each other's products.
#include "attention/hopper/roles.cuh"

static_assert(sizeof(Stages) <= SHARED_BYTES);

// The groups start their products in turn. Left alone, they would fall into step, and both leave the tensor cores idle.
INLINE void await_turn(int group) { sync_warps<kConsumerWarps>(kFirstTurnBarrier + group); }

INLINE void pass_turn(int group) {
  asm volatile("bar.arrive %0, %1;" ::"r"(kFirstTurnBarrier + 1 - group), "n"(32 * kConsumerWarps) : "memory");
}

INLINE void attend(Consumer& own, Turns& turns) {
  Stages& stages = own.stages;
  const auto weigh = [&](int key_tile) {
    stages.key_ring.release(turns.keys);
    own.raise_tops(key_tile);
    each_key_block([&](int i) { own.exponentiate(i); });
    pin(own.scores);
    // Without a branch here, the assembler moves the wait for the outputs ahead of the exponentials.
    if (key_tile == own.key_tiles - 1) stages.query_ring.release(turns.queries++);
  };
  const auto pack_weights = [&] { each_key_block([&](int i) { own.pack_weights(i); }); };

  stages.query_ring.await_full(turns.queries);
  const u32 first_stage = own.await_copy(stages.key_ring, turns.keys);
  if (own.group == 1) await_turn(1);
  own.start_scores(first_stage);
  pass_turn(own.group);
  await_products<0>(own.scores);
  weigh(0);
  pack_weights();

  for (int key_tile = 1; key_tile < own.key_tiles; ++key_tile) {
    const u32 previous = turns.keys++, stage = own.await_copy(stages.key_ring, turns.keys);
    await_turn(own.group);
    own.start_scores(stage);
    own.start_outputs(own.await_copy(stages.value_ring, previous));
    pass_turn(own.group);
    await_products<1>(own.scores);
    weigh(key_tile);
    own.await_outputs();
    stages.value_ring.release(previous);
    pack_weights();
    own.softmax.rescale(own.decays);
  }

  const u32 last_stage = own.await_copy(stages.value_ring, turns.keys);
  if (own.group == 0) await_turn(0);  // so that no turn is left over
  own.start_outputs(last_stage);
  own.await_outputs();
  stages.value_ring.release(turns.keys++);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) wgmma_attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) Stages stages[];
  take_roles(p, *stages, attend);
}
