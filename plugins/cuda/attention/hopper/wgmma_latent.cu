// MLADecode on Hopper. The outputs of 64 rows fill half of a multiprocessor's registers, so two warpgroups have half of
// the columns each. The leader computes the softmax weights, and passes them to the follower through shared memory.
//
// Shared memory holds only two stages of a wide latent. Each is released before the next is used, so that a copy is
// always in flight. The softmax can therefore overlap only its own tile's matmuls, 16 keys at a time.
#include "attention/hopper/roles.cuh"

// A thread's registers, for the thread at the same place in the other group.
struct Mailbox {
  uint4 weights[kKeyBlocks][kGroupThreads];
  float2 corrections[kGroupThreads];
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
    box.ring.wait_empty(turn);
    write(thread_index() % kGroupThreads);
    box.ring.full(turn++).arrive_as_warp();
  }

  template <class Read>
  INLINE void fetch(Read read) {
    box.ring.wait_full(turn);
    read(thread_index() % kGroupThreads);
    box.ring.release(turn++);
  }
};

INLINE void end_tile(Consumer& consumer, Turns& turns) {
  consumer.wait_for_outputs();
  consumer.stages.key_ring.release(turns.keys++);
}

INLINE void lead(Consumer& consumer, Turns& turns, Mail& mail) {
  Stages& stages = consumer.stages;
  stages.query_ring.wait_full(turns.queries);
  for (int key_tile = 0; key_tile < consumer.key_tiles; ++key_tile) {
    const u32 stage = consumer.wait_for_copy(stages.key_ring, turns.keys);
    consumer.start_scores(stage);
    wgmma_wait<0>(consumer.scores);
    if (key_tile == consumer.key_tiles - 1) stages.query_ring.release(turns.queries++);
    consumer.update_maxima(key_tile);
    consumer.softmax.rescale(consumer.corrections);
    fence_registers(consumer.softmax.outputs);
    mail.post([&](u32 thread) {
      mail.box.corrections[thread] = {consumer.corrections[0][0], consumer.corrections[0][1]};
      for_each_key_block([&](int i) {
        consumer.exponentiate(i);
        consumer.pack_weights(i);
        mail.box.weights[i][thread] = {consumer.weights[i][0], consumer.weights[i][1], consumer.weights[i][2],
                                       consumer.weights[i][3]};
        wgmma_fence(consumer.weights[i]);
        consumer.start_output(stage, i);
        wgmma_commit();
      });
    });
    end_tile(consumer, turns);
  }
  mail.post([&](u32 thread) {
    const auto &row_maxima = consumer.softmax.row_maxima[0], &sums = consumer.softmax.sums[0];
    reinterpret_cast<float4&>(mail.box.weights[0][thread]) = {row_maxima[0], row_maxima[1], sums[0], sums[1]};
  });
}

INLINE void follow(Consumer& consumer, Turns& turns, Mail& mail) {
  for (int key_tile = 0; key_tile < consumer.key_tiles; ++key_tile) {
    const u32 stage = consumer.wait_for_copy(consumer.stages.key_ring, turns.keys);
    mail.fetch([&](u32 thread) {
      for_each_key_block([&](int i) {
        const uint4 block = mail.box.weights[i][thread];
        memcpy(consumer.weights[i], &block, sizeof block);
      });
      const float2 corrections = mail.box.corrections[thread];
      consumer.corrections[0][0] = corrections.x;
      consumer.corrections[0][1] = corrections.y;
    });
    consumer.softmax.rescale(consumer.corrections);
    consumer.start_outputs(stage);
    end_tile(consumer, turns);
  }
  mail.fetch([&](u32 thread) {
    const float4 totals = reinterpret_cast<const float4&>(mail.box.weights[0][thread]);
    consumer.softmax.row_maxima[0][0] = totals.x;
    consumer.softmax.row_maxima[0][1] = totals.y;
    consumer.softmax.sums[0][0] = totals.z;
    consumer.softmax.sums[0][1] = totals.w;
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) wgmma_latent(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) Shared shared[];
  if (threadIdx.x == 0) shared->mailbox.ring.init(kGroupWarps, kGroupWarps);
  Mail mail{shared->mailbox};
  run_warp_specialised(p, shared->stages, [&](Consumer& consumer, Turns& turns) {
    consumer.group == 0 ? lead(consumer, turns, mail) : follow(consumer, turns, mail);
  });
}
