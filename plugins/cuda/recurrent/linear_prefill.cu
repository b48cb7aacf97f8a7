// GatedLinearAttention over chunks of up to 16 tokens, as matrix products on tensor cores.
//
// A warp holds 16 columns of the state S, transposed, as accumulators. With the terms of chunk.cuh, a chunk is
//
//   U = solved (V - from_start K S), or V without the delta rule
//   O = from_start Q S + attention U
//   S = from_start[last] S + (to_end K)^T U
//
// In each round, every warp first prepares one chunk, and then takes its columns through all of them. A chunk and its
// round end at any token whose state is to be written.
#include "recurrent/chunk.cuh"

constexpr int kRoundChunks = ROUND_CHUNKS;
static_assert(kKeySize % 8 == 0 && kValueSize % 2 == 0);
static_assert(kRoundChunks <= kWarps && kRoundChunks * sizeof(Chunk) <= SHARED_BYTES);

using Pair = Vector<float, 2>;

// In every product here, rows are the state's columns. A lane's upper and lower row stand for two neighbouring columns,
// so that it reads and writes pairs. Calls `visit(index in the block, upper, lower)` for its four such pairs.
template <class Visit>
INLINE void for_each_pair(Sums& sums, Visit visit) {
  const int first = lane_index() % 4 * 2;
#pragma unroll
  for (int i = 0; i < 4; ++i) visit(first + i / 2 * 8 + i % 2, sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
}

// Multiplies each token's values by its factor.
template <class Factor>
INLINE void scale_tokens(Sums& sums, Factor factor_of) {
  for_each_pair(sums, [&](int i, float& upper, float& lower) {
    const float factor = factor_of(i);
    upper *= factor;
    lower *= factor;
  });
}

// Where the chunks of a round end.
struct Round {
  u64 ends = 0;  // a bit for each of the next 64 tokens
  int token;

  // The whole warp calls this.
  INLINE Round(const Params& p, int first, int end) : token(first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = first + 32 * half + lane_index();
      const bool is_end = own + 1 >= end || written_slot(p.indices, p.step, own) >= 0;
      ends |= u64{__ballot_sync(kAllLanes, is_end)} << 32 * half;
    }
  }

  INLINE int chunk_length() const { return __ffs(u32(ends) | 1 << (kChunk - 1)); }

  INLINE void advance() {
    const int length = chunk_length();
    token += length;
    ends >>= length;
  }
};

struct WarpState {
  Sums blocks[kKeyBlocks];
  Head head;
  int column;

  INLINE bool has_column() const { return column < kValueSize; }

  // Calls `visit(is in the state, address, upper, lower)` for each of the lane's pairs.
  template <class Visit>
  INLINE void for_each_stored(const Params& p, int slot, Visit visit) {
    float* first = head.state(p, slot) + lane_index() % 4 * 2 * kValueSize + column;
#pragma unroll
    for (int i = 0; i < 4 * kKeyBlocks; ++i) {
      const int row = i / 2 * 8 + i % 2;
      float* sums = blocks[i / 4][i / 2 % 2] + i % 2;
      visit(has_column() && row < kKeySize, first + row * kValueSize, sums[0], sums[2]);
    }
  }

  INLINE void load(const Params& p, const Sequence& sequence) {
    for_each_stored(p, sequence.initial_slot, [&](bool exists, const float* from, float& upper, float& lower) {
      const Pair pair = exists && sequence.initial_slot >= 0 ? Pair::load(from) : repeated<2>(sequence.initial_value);
      upper = pair[0];
      lower = pair[1];
    });
  }

  INLINE void store(const Params& p, int slot) {
    for_each_stored(p, slot, [&](bool exists, float* to, float upper, float lower) {
      if (exists) store_state(Pair{upper, lower}, to);
    });
  }

  INLINE void advance(const Params& p, const Chunk& chunk, int first_token, int length) {
    const auto offset = [&](int i) { return head.value(p, first_token + i) + column; };
    Sums written;
    for_each_pair(written, [&](int i, float& upper, float& lower) {
      const Pair pair = i < length && has_column() ? load_floats<2>(p.value + offset(i)) : Pair{};
      upper = pair[0];
      lower = pair[1];
    });

    Sums recalled = {}, outputs = {};
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      const auto state = Terms<kTerms>::of(blocks[block]);
      multiply_terms<kTerms>(outputs, state, chunk.queries.transposed(block));
      if constexpr (kDeltaRule) multiply_terms<kTerms>(recalled, state, chunk.keys.transposed(block));
    }
    if constexpr (kDeltaRule) apply_delta_rule(chunk, recalled, written);

    scale_tokens(outputs, [&](int i) { return chunk.from_start[i] * chunk.query_norms[i]; });
    multiply_terms<kTerms>(outputs, Terms<kTerms>::of(written), chunk.attention.transposed());
    for_each_pair(outputs, [&](int i, float upper, float lower) {
      if (i < length && has_column()) store_floats(Pair{upper, lower}, p.output + offset(i));
    });

    scale_tokens(written, [&](int i) { return chunk.to_end[i]; });
    update(chunk, Terms<kTerms>::of(written));
  }

  // Turns the values into U.
  static INLINE void apply_delta_rule(const Chunk& chunk, Sums& recalled, Sums& values) {
    scale_tokens(recalled, [&](int i) { return chunk.from_start[i] * chunk.key_norms[i]; });
    Sums errors;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      errors[i / 4][i % 4] = values[i / 4][i % 4] - recalled[i / 4][i % 4];
      values[i / 4][i % 4] = 0;
    }
    multiply_terms<kTerms>(values, Terms<kTerms>::of(errors), chunk.solved.transposed());
  }

  // Tensor cores round their sums towards zero. The state is added outside them, or a long sequence would shrink it.
  INLINE void update(const Chunk& chunk, const Terms<kTerms>& written) {
    const float decay = chunk.from_start[kChunk - 1];
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      Sums change = {};
      multiply_terms<kTerms>(change, written, chunk.keys.right(block));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        blocks[block][i / 4][i % 4] = decay * blocks[block][i / 4][i % 4] + change[i / 4][i % 4];
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * kWarps, 1) linear_prefill(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) Chunk chunks[];
  follow_previous_launch();
  const Sequence sequence(p.indices, p.step, blockIdx.x);
  if (sequence.is_filler || sequence.length() <= p.max_short) return;

  const Head head(p);
  const int first_column = 16 * (head.column_group * kWarps + warp_index());
  WarpState state{.head = head, .column = first_column + int(lane_index()) / 4 * 2};
  state.load(p, sequence);

  for (int first = sequence.begin; first < sequence.end;) {
    Round round(p, first, sequence.end);
    Round own = round;
    for (int i = 0; i < warp_index(); ++i) own.advance();
    if (warp_index() < kRoundChunks && own.token < sequence.end) {
      chunks[warp_index()].prepare(p, head, own.token, own.chunk_length());
    }
    __syncthreads();
    int slot = -1;
#pragma unroll 1
    for (int i = 0; i < kRoundChunks && round.token < sequence.end && slot < 0; ++i) {
      if (first_column < kValueSize) state.advance(p, chunks[i], round.token, round.chunk_length());
      round.advance();
      slot = written_slot(p.indices, p.step, round.token - 1);
    }
    if (slot >= 0) state.store(p, slot);
    __syncthreads();
    first = round.token;
  }
}
