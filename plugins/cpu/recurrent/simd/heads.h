// What linear attention's decode and prefill both read for a token.
#pragma once

#include "cpu/recurrent/simd/rows.h"

namespace kvplug::cpu::recurrent {
namespace {

constexpr float kL2Epsilon = 1e-6f;

// A smaller decay counts as 0, which keeps slow subnormals out of the products.
KVPLUG_INLINE float flushed(float decay) { return decay < 0x1p-64f ? 0 : decay; }

KVPLUG_INLINE float decay_of(const LinearAttention& op, int64_t token, int64_t head) {
  return flushed(__builtin_expf(op.log_decay[token * op.value_heads + head]));
}

KVPLUG_INLINE int64_t key_place(const LinearAttention& op, int64_t token, int64_t key_head) {
  return (token * op.key_heads + key_head) * op.key_size;
}

KVPLUG_INLINE int64_t value_place(const LinearAttention& op, int64_t token, int64_t head) {
  return (token * op.value_heads + head) * op.value_size;
}

KVPLUG_INLINE int64_t key_head_of(const LinearAttention& op, const Run& run) {
  return run.first_head / (op.value_heads / op.key_heads);
}

// Reads one head of the queries or the keys, normalises it if the op does, and multiplies it by `factor`.
void read_head(const LinearAttention& op, const void* tensor, int64_t place, float factor, float* head) {
  const int size = op.key_size;
  read_row(op.type, tensor, place, head, size);
  if (op.l2_norm) {
    Floats squares = {};
    for (int i = 0; i < size; i += kLanes) squares += load(head + i) * load(head + i);
    factor /= __builtin_sqrtf(lane_sum(squares) + kL2Epsilon);
  }
  for (int i = 0; i < size; i += kLanes) store(head + i, load(head + i) * factor);
}

}  // namespace
}  // namespace kvplug::cpu::recurrent
