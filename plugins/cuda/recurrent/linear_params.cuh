// What the two kernels of GatedLinearAttention share.
//
// A state's columns do not depend on each other, so each warp keeps some of them in registers, with all their rows,
// from a sequence's first token to its last. The grid is (sequences, value heads x groups of columns).
#pragma once

#include "recurrent/floats.cuh"
#include "recurrent/sequence.cuh"

using Activation = ACTIVATION;

constexpr int kKeySize = KEY_SIZE;
constexpr bool kDeltaRule = DELTA_RULE;
constexpr int kWarps = 4;

// The layout matches plans/recurrent.py.
struct Params {
  const Activation* query;
  const Activation* key;
  const Activation* value;
  const float* log_decay;
  const float* beta;
  float* state;
  Activation* output;
  StateIndices indices;
  StateStep step;
  int key_heads, value_heads, value_size;
  int max_short;  // linear_decode.cu takes the sequences of up to this many tokens, and linear_prefill.cu the others
  int l2_norm;
  float scale;

  INLINE float inverse_norm(float squares) const { return l2_norm ? rsqrtf(squares + 1e-6f) : 1; }
};

// A block's head, and the offsets of its parts of the tensors.
struct Head {
  int index, key_index;
  int column_group;

  INLINE explicit Head(const Params& p) {
    const u32 groups = gridDim.y / p.value_heads;
    index = blockIdx.y / groups;
    key_index = index / (p.value_heads / p.key_heads);
    column_group = blockIdx.y % groups;
  }

  INLINE i64 gate(const Params& p, int token) const { return i64{token} * p.value_heads + index; }
  INLINE i64 key(const Params& p, int token) const { return (i64{token} * p.key_heads + key_index) * kKeySize; }
  INLINE i64 value(const Params& p, int token) const { return gate(p, token) * p.value_size; }
  INLINE float* state(const Params& p, int slot) const { return p.state + value(p, slot) * kKeySize; }
};
