// The causal convolution of some channels. The last inputs are kept in a ring of float32 rows.
#pragma once

#include "cpu/recurrent/simd/rows.h"
#include "cpu/simd/softmax.h"

namespace kvplug::cpu::recurrent {
namespace {
namespace convolution {

constexpr int kVectors = 4;  // that are summed side by side
constexpr int kTokensAhead = 2;

KVPLUG_INLINE Floats silu(Floats x) {
  const Floats e = exp2(absolute(x) * -1.44269504f);
  return x * (x < 0 ? e : splat(1)) / (1.0f + e);
}

KVPLUG_INLINE int64_t history_of(const Convolution& op) { return (op.kernel_size - 1) * op.dilation; }

KVPLUG_INLINE int64_t width_of(int channels) { return round_up(channels, kVectors * kRowPadding); }

int64_t scratch_floats(const Convolution& op, int channels) {
  return (2 + 2 * op.kernel_size + history_of(op) + 1) * width_of(channels);
}

class Channels {
 public:
  Channels(const Convolution& op, int64_t first, int count, float* scratch)
      : op_(op),
        first_(first),
        count_(count),
        width_(width_of(count)),
        history_(history_of(op)),
        bias_(scratch),
        sums_(bias_ + width_),
        weights_(sums_ + width_),
        taps_(weights_ + op.kernel_size * width_),
        ring_(taps_ + op.kernel_size * width_) {
    if (count < width_) fill(scratch, scratch_floats(op, count), 0);
    op.bias ? read_row(op.type, op.bias, first, bias_, count) : fill(bias_, count, 0);
    read_row(op.type, op.weight, first * op.kernel_size, weights_, count * op.kernel_size);
    transpose(weights_, op.kernel_size, taps_, width_, count, int(op.kernel_size));
  }

  void run(int64_t sequence) {
    const int64_t first = op_.slots.cu_seqlens_q[sequence];
    const int64_t end = op_.slots.cu_seqlens_q[sequence + 1];
    if (first == end) return;
    read_state(op_.slots.initial[sequence]);
    for (int64_t token = first; token < end; ++token) {
      if (token + kTokensAhead < op_.tokens) {
        prefetch_row(op_.type, op_.input, place(token + kTokensAhead), count_);
        prefetch_row(op_.type, op_.output, place(token + kTokensAhead), count_);
      }
      read_row(op_.type, op_.input, place(token), row(history_), count_);
      sum_taps();
      write_row(op_.type, sums_, op_.output, place(token), count_);
      oldest_ = oldest_ < history_ ? oldest_ + 1 : 0;
      if (op_.slots.mapping[token] >= 0) write_state(op_.slots.mapping[token]);
    }
  }

 private:
  int64_t place(int64_t row) const { return row * op_.channels + first_; }

  // Row 0 is the oldest input, and row `history_` the current one.
  float* row(int64_t index) const {
    const int64_t at = oldest_ + index;
    return ring_ + (at > history_ ? at - history_ - 1 : at) * width_;
  }

  void read_state(int64_t slot) {
    for (int64_t i = 0; i < history_; ++i) {
      slot < 0 ? fill(row(i), count_, 0) : upcast_row(op_.pool + place(slot * history_ + i), row(i), count_);
    }
  }

  void write_state(int64_t slot) const {
    for (int64_t i = 0; i < history_; ++i) {
      std::memcpy(op_.pool + place(slot * history_ + i), row(i), count_ * sizeof(float));
    }
  }

  KVPLUG_KERNEL void sum_taps() const {
    const Channels own = *this;  // a copy that the stores cannot alias
    const int64_t kernel_size = op_.kernel_size;
    const int64_t dilation = op_.dilation;
    const bool has_silu = op_.silu;
    for (int64_t c = 0; c < own.count_; c += kVectors * kLanes) {
      Floats sums[kVectors];
      KVPLUG_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = load(own.bias_ + c + v * kLanes);
      for (int64_t k = 0; k < kernel_size; ++k) {
        const float* inputs = own.row(k * dilation) + c;
        const float* taps = own.taps_ + k * own.width_ + c;
        KVPLUG_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += load(inputs + v * kLanes) * load(taps + v * kLanes);
      }
      KVPLUG_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(own.sums_ + c + v * kLanes, has_silu ? silu(sums[v]) : sums[v]);
      }
    }
  }

  const Convolution& op_;
  const int64_t first_;
  const int count_;
  const int64_t width_, history_;
  float *const bias_, *const sums_;
  float* const weights_;  // [count][kernel_size]
  float* const taps_;     // [kernel_size][width]
  float* const ring_;     // [history + 1][width]
  int64_t oldest_ = 0;
};

void run(const Convolution& op, int64_t first_channel, int count, float* scratch) {
  Channels channels(op, first_channel, count, scratch);
  for (int64_t sequence = 0; sequence < op.slots.batch; ++sequence) channels.run(sequence);
}

}  // namespace convolution
}  // namespace
}  // namespace kvplug::cpu::recurrent
