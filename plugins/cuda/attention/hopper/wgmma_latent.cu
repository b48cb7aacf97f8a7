// MLADecode on Hopper. The outputs of 64 rows fill half of a multiprocessor's registers, so two warpgroups have half of
// the columns each. The leader works out the weights, and posts them to the follower.
//
// Shared memory holds only two stages of a wide latent. Each is let go before the next is touched, so that a copy is
// always under way. That leaves the softmax to hide behind its own tile's products, 16 keys at a time.
#include "attention/hopper/roles.cuh"

// A thread's registers, for the thread at the same place in the other group.
struct Mailbox {
  uint4 weights[kKeyBlocks][kGroupThreads];
  float2 decays[kGroupThreads];
  Ring<1> ring;
};

struct Shared {
  Stages stages;
  Mailbox mailbox;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Mail {
  Mailbox& box;
  u32 turn = 0;

  template <class Write>
  INLINE void post(Write write) {
    box.ring.await_empty(turn);
    write(thread_index() % kGroupThreads);
    box.ring.full(turn++).arrive_as_warp();
  }

  template <class Read>
  INLINE void fetch(Read read) {
    box.ring.await_full(turn);
    read(thread_index() % kGroupThreads);
    box.ring.release(turn++);
  }
};

INLINE void end_tile(Consumer& own, Turns& turns) {
  own.await_outputs();
  own.stages.key_ring.release(turns.keys++);
}

INLINE void lead(Consumer& own, Turns& turns, Mail& mail) {
  Stages& stages = own.stages;
  stages.query_ring.await_full(turns.queries);
  for (int key_tile = 0; key_tile < own.key_tiles; ++key_tile) {
    const u32 stage = own.await_copy(stages.key_ring, turns.keys);
    own.start_scores(stage);
    await_products<0>(own.scores);
    if (key_tile == own.key_tiles - 1) stages.query_ring.release(turns.queries++);
    own.raise_tops(key_tile);
    own.softmax.rescale(own.decays);
    pin(own.softmax.outputs);
    mail.post([&](u32 thread) {
      mail.box.decays[thread] = {own.decays[0][0], own.decays[0][1]};
      each_key_block([&](int i) {
        own.exponentiate(i);
        own.pack_weights(i);
        mail.box.weights[i][thread] = {own.weights[i][0], own.weights[i][1], own.weights[i][2], own.weights[i][3]};
        begin_products(own.weights[i]);
        own.start_output(stage, i);
        commit_products();
      });
    });
    end_tile(own, turns);
  }
  mail.post([&](u32 thread) {
    const auto &tops = own.softmax.tops[0], &sums = own.softmax.sums[0];
    reinterpret_cast<float4&>(mail.box.weights[0][thread]) = {tops[0], tops[1], sums[0], sums[1]};
  });
}

INLINE void follow(Consumer& own, Turns& turns, Mail& mail) {
  for (int key_tile = 0; key_tile < own.key_tiles; ++key_tile) {
    const u32 stage = own.await_copy(own.stages.key_ring, turns.keys);
    mail.fetch([&](u32 thread) {
      each_key_block([&](int i) {
        const uint4 block = mail.box.weights[i][thread];
        memcpy(own.weights[i], &block, sizeof block);
      });
      const float2 decays = mail.box.decays[thread];
      own.decays[0][0] = decays.x, own.decays[0][1] = decays.y;
    });
    own.softmax.rescale(own.decays);
    own.start_outputs(stage);
    end_tile(own, turns);
  }
  mail.fetch([&](u32 thread) {
    const float4 totals = reinterpret_cast<const float4&>(mail.box.weights[0][thread]);
    own.softmax.tops[0][0] = totals.x, own.softmax.tops[0][1] = totals.y;
    own.softmax.sums[0][0] = totals.z, own.softmax.sums[0][1] = totals.w;
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) wgmma_latent(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) Shared shared[];
  if (threadIdx.x == 0) shared->mailbox.ring.set_up(kGroupWarps, kGroupWarps);
  Mail mail{shared->mailbox};
  take_roles(p, shared->stages,
             [&](Consumer& own, Turns& turns) { own.group == 0 ? lead(own, turns, mail) : follow(own, turns, mail); });
}
