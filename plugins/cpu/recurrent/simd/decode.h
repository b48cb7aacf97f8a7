// Linear attention for one token, on the pool's own memory. A head's state comes from memory once: the delta rule's
// second pass finds it in the cache.
#pragma once

#include "cpu/recurrent/simd/heads.h"

namespace kvplug::cpu::recurrent {
namespace {
namespace decode {

constexpr int kMostVectors = kAccumulators / 3;

struct Token {
  const float *query, *key, *value;
  float decay;
  const float* beta;  // or null
  int key_size, value_size;
  const float* before;
  float* after;
  float* output;
};

// The state's columns are independent. This updates N vectors of them.
template <int N>
KVPLUG_KERNEL void update_columns(const Token token, int column) {
  Floats updates[N];
  KVPLUG_UNROLL for (int v = 0; v < N; ++v) updates[v] = load(token.value + column + v * kLanes);
  if (token.beta) {
    Floats recalled[N] = {};
    for (int i = 0; i < token.key_size; ++i) {
      const float* row = token.before + i * token.value_size + column;
      KVPLUG_UNROLL for (int v = 0; v < N; ++v) recalled[v] += load(row + v * kLanes) * token.key[i];
    }
    KVPLUG_UNROLL for (int v = 0; v < N; ++v) updates[v] = (updates[v] - recalled[v] * token.decay) * *token.beta;
  }
  Floats outputs[N] = {};
  for (int i = 0; i < token.key_size; ++i) {
    const int place = i * token.value_size + column;
    const float key = token.key[i];
    const float query = token.query[i];
    KVPLUG_UNROLL for (int v = 0; v < N; ++v) {
      const Floats state = load(token.before + place + v * kLanes) * token.decay + updates[v] * key;
      store(token.after + place + v * kLanes, state);
      outputs[v] += state * query;
    }
  }
  KVPLUG_UNROLL for (int v = 0; v < N; ++v) store(token.output + column + v * kLanes, outputs[v]);
}

// Covers the columns from `column` on, in strips of N vectors and then in narrower ones.
template <int N>
KVPLUG_INLINE void update_strips(const Token& token, int column) {
  for (; column + N * kLanes <= token.value_size; column += N * kLanes) update_columns<N>(token, column);
  if constexpr (N * kLanes > kRowPadding) update_strips<N / 2>(token, column);
}

int64_t scratch_floats(const LinearAttention& op, const Run&) {
  return 2 * round_up(op.key_size, kRowPadding) + 2 * op.value_size;
}

void run(const LinearAttention& op, const Run& run, float* scratch) {
  float* query = scratch;
  float* key = query + round_up(op.key_size, kRowPadding);
  float* value = key + round_up(op.key_size, kRowPadding);
  float* output = value + op.value_size;
  const int64_t at = run.first_token;
  const int64_t place = key_place(op, at, key_head_of(op, run));
  read_head(op, op.query, place, op.scale, query);
  read_head(op, op.key, place, 1, key);
  for (int64_t i = 0; i < run.heads; ++i) {
    const int64_t head = run.first_head + i;
    const int64_t offset = i * op.key_size * op.value_size;
    read_row(op.type, op.value, value_place(op, at, head), value, op.value_size);
    const Token token{
        .query = query,
        .key = key,
        .value = value,
        .decay = decay_of(op, at, head),
        .beta = op.beta ? op.beta + at * op.value_heads + head : nullptr,
        .key_size = op.key_size,
        .value_size = op.value_size,
        .before = run.before + offset,
        .after = run.after + offset,
        .output = output,
    };
    update_strips<kMostVectors>(token, 0);
    write_row(op.type, output, op.output, value_place(op, at, head), op.value_size);
  }
}

}  // namespace decode
}  // namespace
}  // namespace kvplug::cpu::recurrent
