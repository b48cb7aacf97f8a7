// The recurrent ops' part of the interface to an instruction set's build. As in cpu/kernels.h, it is plain data.
#pragma once

#include <cstdint>

#include "cpu/element_type.h"

namespace kvplug::cpu::recurrent {

// Which tokens belong to which sequence, and the slots of a pool of states that each reads and writes.
struct Slots {
  int64_t batch;
  const int32_t* cu_seqlens_q;
  const int32_t* initial;  // [batch]
  const int32_t* mapping;  // [tokens]
};

struct Convolution {
  ElementType type;  // of input, weight, bias and output
  int64_t tokens, channels, kernel_size, dilation;
  const void* input;   // [tokens][channels]
  const void* weight;  // [channels][kernel_size]
  const void* bias;    // [channels], or null
  bool silu;
  Slots slots;
  void* output;
  float* pool;  // [slots][(kernel_size - 1) * dilation][channels]
};

struct LinearAttention {
  ElementType type;  // of query, key, value and output
  int64_t tokens, key_heads, value_heads;
  int key_size, value_size;
  const void *query, *key;  // [tokens][key_heads][key_size]
  const void* value;        // [tokens][value_heads][value_size]
  const float* log_decay;   // [tokens][value_heads]
  const float* beta;        // the same, or null
  float scale;
  bool l2_norm;
  Slots slots;
  void* output;
  float* pool;  // [slots][value_heads][key_size][value_size]
};

// Consecutive tokens of one sequence, for some value heads that share a key head. Only the last token's state is kept.
struct Run {
  int64_t first_token, end_token;
  int64_t first_head, heads;
  const float* before;  // those heads' states, or null for zeros
  float* after;         // or null. It may be `before`.
};

struct RunKernel {
  int64_t (*scratch_floats)(const LinearAttention&, const Run&);
  void (*run)(const LinearAttention&, const Run&, float* scratch);
};

struct Kernels {
  int64_t (*convolution_scratch_floats)(const Convolution&, int channels);
  // Convolves some channels of every sequence.
  void (*convolve)(const Convolution&, int64_t first_channel, int channels, float* scratch);
  RunKernel decode;   // one token, from one slot to another, with a value_size that is a multiple of kRowPadding
  RunKernel prefill;  // any run
};

}  // namespace kvplug::cpu::recurrent
