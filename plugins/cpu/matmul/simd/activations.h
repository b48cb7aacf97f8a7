// What is done to rows before and after a product: norms, quantisation, gates and rotations.
#pragma once

#include "cpu/matmul/simd/dot.h"
#include "cpu/simd/softmax.h"

namespace kvplug::cpu::matmul {
namespace {

constexpr int kBlockVectors = kBlock / kLanes;
using BlockValues = Floats[kBlockVectors];

// Zeros follow the row's end.
KVPLUG_INLINE void load_block(const float* row, int64_t first, int64_t size, BlockValues& x) {
  if (first + kBlock <= size) {
    KVPLUG_UNROLL for (int v = 0; v < kBlockVectors; ++v) x[v] = load(row + first + v * kLanes);
    return;
  }
  float padded[kBlock] = {};
  std::memcpy(padded, row + first, (size - first) * sizeof(float));
  KVPLUG_UNROLL for (int v = 0; v < kBlockVectors; ++v) x[v] = load(padded + v * kLanes);
}

KVPLUG_INLINE float inverse_rms(const float* row, int64_t size, float epsilon) {
  BlockValues squares = {}, x;
  for (int64_t first = 0; first < size; first += kBlock) {
    load_block(row, first, size, x);
    KVPLUG_UNROLL for (int v = 0; v < kBlockVectors; ++v) squares[v] = fma(x[v], x[v], squares[v]);
  }
  KVPLUG_UNROLL for (int v = 1; v < kBlockVectors; ++v) squares[0] += squares[v];
  return 1 / __builtin_sqrtf(lane_sum(squares[0]) / float(size) + epsilon);
}

// A row, read a block at a time through its norm.
class NormedRow {
 public:
  NormedRow(const float* row, int64_t size, Norm norm)
      : row_(row), weights_(norm.weight), size_(size), factor_(weights_ ? inverse_rms(row, size, norm.epsilon) : 1) {}

  int64_t blocks() const { return (size_ + kBlock - 1) / kBlock; }

  KVPLUG_INLINE void read(int64_t block, BlockValues& x) const {
    load_block(row_, block * kBlock, size_, x);
    if (!weights_) return;
    BlockValues weights;
    load_block(weights_, block * kBlock, size_, weights);
    KVPLUG_UNROLL for (int v = 0; v < kBlockVectors; ++v) x[v] = x[v] * factor_ * weights[v];
  }

 private:
  const float *row_, *weights_;
  int64_t size_;
  float factor_;
};

KVPLUG_KERNEL void prepare_floats(const float* values, int64_t size, Norm norm, void* blocks, int64_t stride) {
  const NormedRow row(values, size, norm);
  for (int64_t block = 0; block < row.blocks(); ++block) {
    BlockValues x;
    row.read(block, x);
    float* to = static_cast<FloatBlock*>(blocks)[block * stride].values;
    KVPLUG_UNROLL for (int v = 0; v < kBlockVectors; ++v) store(to + v * kLanes, x[v]);
  }
}

// Rounds four blocks to int8. Together they share the steps across lanes, which are slow.
KVPLUG_INLINE void quantise(const BlockValues (&x)[4], QuantisedBlock* const (&blocks)[4]) {
  Floats magnitudes[4], sums[4] = {};
  KVPLUG_UNROLL for (int b = 0; b < 4; ++b) {
    magnitudes[b] = absolute(x[b][0]);
    KVPLUG_UNROLL for (int v = 1; v < kBlockVectors; ++v) magnitudes[b] = larger(magnitudes[b], absolute(x[b][v]));
  }
  const Quad largest = lane_maxima(magnitudes);
  const Quad factors = largest > 0x1p-120f ? 127.0f / largest : 0;  // it would overflow for smaller values
  KVPLUG_UNROLL for (int b = 0; b < 4; ++b) {
    KVPLUG_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      const Floats rounded = fma(x[b][v], splat(factors[b]), splat(kRounder));
      store_low_bytes(blocks[b]->values + v * kLanes, Words(rounded));
      sums[b] += rounded - kRounder;
    }
  }
  // A sum is NaN if any value is NaN or infinite. The scale then carries that into every result.
  const Quad sum = lane_sums(sums);
  const Quad scales = sum == sum ? largest * (1.0f / 127) : sum;
  const QuadWords integer_sums = QuadWords(sum + kRounder) - kRounderBits;
  const QuadWords int4_starts = int4_start(integer_sums), int8_starts = int8_start(integer_sums);
  KVPLUG_UNROLL for (int b = 0; b < 4; ++b) {
    blocks[b]->scale = scales[b];
    blocks[b]->sum = sum[b];
    blocks[b]->int4_start = int4_starts[b];
    blocks[b]->int8_start = int8_starts[b];
  }
}

KVPLUG_KERNEL void prepare_integers(const float* values, int64_t size, Norm norm, void* blocks, int64_t stride) {
  const NormedRow row(values, size, norm);
  for (int64_t first = 0; first < row.blocks(); first += 4) {
    BlockValues x[4];
    QuantisedBlock* to[4];
    KVPLUG_UNROLL for (int b = 0; b < 4; ++b) {
      const int64_t block = smaller(first + b, row.blocks() - 1);  // the last one fills the group
      row.read(block, x[b]);
      to[b] = static_cast<QuantisedBlock*>(blocks) + block * stride;
    }
    quantise(x, to);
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
