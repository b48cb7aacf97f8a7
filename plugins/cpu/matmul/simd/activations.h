// What is done to rows before and after a product: norms, quantisation, gates and rotations.
#pragma once

#include "cpu/matmul/simd/dot.h"
#include "cpu/simd/softmax.h"

namespace kvplug::cpu::matmul {
namespace {

using BlockValues = Floats[kBlock / kLanes];

// Zeros follow the row's end.
KVPLUG_INLINE void load_block(const float* row, int64_t first, int64_t size, BlockValues& x) {
  if (first + kBlock <= size) {
    KVPLUG_UNROLL for (int v = 0; v < kBlock / kLanes; ++v) x[v] = load(row + first + v * kLanes);
    return;
  }
  float padded[kBlock] = {};
  std::memcpy(padded, row + first, (size - first) * sizeof(float));
  KVPLUG_UNROLL for (int v = 0; v < kBlock / kLanes; ++v) x[v] = load(padded + v * kLanes);
}

KVPLUG_INLINE float inverse_rms(const float* row, int64_t size, float epsilon) {
  BlockValues squares = {}, x;
  for (int64_t first = 0; first < size; first += kBlock) {
    load_block(row, first, size, x);
    KVPLUG_UNROLL for (int v = 0; v < kBlock / kLanes; ++v) squares[v] = fma(x[v], x[v], squares[v]);
  }
  KVPLUG_UNROLL for (int v = 1; v < kBlock / kLanes; ++v) squares[0] += squares[v];
  return 1 / __builtin_sqrtf(lane_sum(squares[0]) / float(size) + epsilon);
}

KVPLUG_INLINE void write_block(const BlockValues& x, FloatBlock& block) {
  KVPLUG_UNROLL for (int v = 0; v < kBlock / kLanes; ++v) store(block.values + v * kLanes, x[v]);
}

KVPLUG_INLINE void write_block(const BlockValues& x, QuantisedBlock& block) {
  constexpr float rounder = 0x1.8p23f;  // adding it leaves the rounded integer in the low bits
  Floats magnitudes = absolute(x[0]);
  KVPLUG_UNROLL for (int v = 1; v < kBlock / kLanes; ++v) magnitudes = larger(magnitudes, absolute(x[v]));
  const float largest = lane_max(magnitudes);
  const Floats factor = splat(largest > 0x1p-120f ? 127 / largest : 0);  // it would overflow for smaller values
  Floats sums = {};
  KVPLUG_UNROLL for (int v = 0; v < kBlock / kLanes; ++v) {
    const Floats rounded = fma(x[v], factor, splat(rounder));
    store_low_bytes(block.values + v * kLanes, Words(rounded));
    sums += rounded - rounder;
  }
  // The sum is NaN if any value is NaN or infinite. The scale then carries that into every result.
  const float sum = lane_sum(sums);
  block.sum = sum;
  block.scale = sum == sum ? largest * (1.0f / 127) : sum;
  set_starts(block, sum == sum ? int32_t(sum) : 0);
}

template <class Block>
KVPLUG_KERNEL void prepare(const float* row, int64_t size, Norm norm, void* blocks, int64_t stride) {
  const float factor = norm.weight ? inverse_rms(row, size, norm.epsilon) : 1;
  for (int64_t first = 0; first < size; first += kBlock) {
    BlockValues x, weights;
    load_block(row, first, size, x);
    if (norm.weight) {
      load_block(norm.weight, first, size, weights);
      KVPLUG_UNROLL for (int v = 0; v < kBlock / kLanes; ++v) x[v] = x[v] * factor * weights[v];
    }
    write_block(x, static_cast<Block*>(blocks)[first / kBlock * stride]);
  }
}

KVPLUG_INLINE Floats sigmoid(Floats x) {
  const Floats e = exp2(absolute(x) * -1.44269504f);
  return (x < 0 ? e : splat(1)) / (1.0f + e);
}

void gate(Activation activation, float* gates, const float* up, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats x = load(gates + i);
    // (1 + tanh(y)) / 2 is sigmoid(2 * y).
    const Floats argument = activation == Activation::silu ? x : x * (1.59576912f + 0.0713548163f * x * x);
    store(gates + i, x * sigmoid(argument) * load(up + i));
  }
}

void rotate(float* row, int64_t heads, int64_t half, const float* cos, const float* sin) {
  for (float* first = row; first < row + heads * 2 * half; first += 2 * half) {
    float* second = first + half;
    int64_t i = 0;
    for (; i + kLanes <= half; i += kLanes) {
      const Floats a = load(first + i), b = load(second + i);
      store(first + i, a * load(cos + i) - b * load(sin + i));
      store(second + i, b * load(cos + i) + a * load(sin + i));
    }
    KVPLUG_ROLLED for (; i < half; ++i) {
      const float a = first[i], b = second[i];
      first[i] = a * cos[i] - b * sin[i];
      second[i] = b * cos[i] + a * sin[i];
    }
  }
}

}  // namespace
}  // namespace kvplug::cpu::matmul
