// Linear attention for many tokens, a chunk at a time. Let S be the state before a chunk, g[i] the decay from there to
// its token i, and d[i][j] the decay from token j to token i. Then
//
//   u[i]      = beta[i] * (v[i] - g[i] * k[i] @ S - sum(d[i][j] * (k[i] . k[j]) * u[j] for j < i))
//   output[i] = g[i] * q[i] @ S + sum(d[i][j] * (q[i] . k[j]) * u[j] for j <= i)
//   next S    = g[last] * S + sum(outer(k[j], d[last][j] * u[j]) for all j)
//
// so that all the work on S is in matrix products. g and d are running products of the tokens' decays. Differences of
// summed logarithms would cancel after one very negative term, and be NaN after -inf.
#pragma once

#include "cpu/recurrent/simd/heads.h"
#include "cpu/recurrent/simd/product.h"
#include "cpu/simd/softmax.h"

namespace kvplug::cpu::recurrent {
namespace {
namespace prefill {

// Longer chunks only add work: the sums over j grow, and the products are already deep enough.
constexpr int kChunk = 16;
// The state's columns are independent, and are kept in strips as wide as a register tile.
constexpr int kStripVectors = kAccumulators / 6;
constexpr int kStrip = kStripVectors * kLanes;
constexpr int kStripPadding = larger(kStrip, kRowPadding);

int64_t scratch_floats(const LinearAttention& op, const Run& run) {
  const int64_t key_width = round_up(op.key_size, kRowPadding);
  const int64_t value_width = round_up(op.value_size, kStripPadding);
  return 3 * kChunk * key_width + (kChunk + run.heads * op.key_size) * value_width;
}

class Chunks {
 public:
  Chunks(const LinearAttention& op, const Run& run, float* scratch)
      : op_(op),
        run_(run),
        key_head_(key_head_of(op, run)),
        key_width_(round_up(op.key_size, kRowPadding)),
        value_width_(round_up(op.value_size, kStripPadding)),
        rows_(scratch),
        keys_by_size_(rows_ + 2 * kChunk * key_width_),
        values_(keys_by_size_ + kChunk * key_width_),
        states_(values_ + kChunk * value_width_) {}

  void run() {
    fill(keys_by_size_, kChunk * (key_width_ + value_width_), 0);
    read_states();
    for (first_ = run_.first_token; first_ < run_.end_token; first_ += kChunk) {
      count_ = int(smaller<int64_t>(kChunk, run_.end_token - first_));
      read_queries_and_keys();
      for (int64_t head = run_.first_head; head < run_.first_head + run_.heads; ++head) attend(head);
    }
    if (run_.after) write_states();
  }

 private:
  float* strip(int64_t head, int column) const {
    return states_ + ((head - run_.first_head) * value_width_ + column) * op_.key_size;
  }

  // Calls visit(a row of a strip, its place in the run's states, its columns there).
  template <class Visit>
  KVPLUG_INLINE void for_strip_rows(Visit visit) const {
    const int key_size = op_.key_size;
    const int value_size = op_.value_size;
    for (int64_t head = 0; head < run_.heads; ++head) {
      for (int i = 0; i < key_size; ++i) {
        for (int column = 0; column < value_size; column += kStrip) {
          float* row = strip(run_.first_head + head, column) + i * kStrip;
          const int64_t place = (head * key_size + i) * value_size + column;
          // With a constant size, a copy is inlined.
          column + kStrip <= value_size ? visit(row, place, kStrip) : visit(row, place, value_size - column);
        }
      }
    }
  }

  void read_states() const {
    if (!run_.before || op_.value_size % kStrip) fill(states_, run_.heads * op_.key_size * value_width_, 0);
    if (!run_.before) return;
    for_strip_rows([&](float* row, int64_t place, int columns) {
      std::memcpy(row, run_.before + place, columns * sizeof(float));
    });
  }

  void write_states() const {
    for_strip_rows([&](const float* row, int64_t place, int columns) {
      std::memcpy(run_.after + place, row, columns * sizeof(float));
    });
  }

  // Only the delta rule multiplies the keys, which follow the queries, by the keys and the state.
  int product_rows() const { return op_.beta ? 2 * count_ : count_; }

  void read_queries_and_keys() {
    float* keys = rows_ + count_ * key_width_;
    for (int i = 0; i < count_; ++i) {
      const int64_t place = key_place(op_, first_ + i, key_head_);
      read_head(op_, op_.query, place, op_.scale, rows_ + i * key_width_);
      read_head(op_, op_.key, place, 1, keys + i * key_width_);
    }
    transpose(keys, key_width_, keys_by_size_, kChunk, count_, op_.key_size);
    multiply<kChunk>({rows_, key_width_, keys_by_size_, scores_[0], product_rows(), op_.key_size, nullptr});
  }

  void find_decays(int64_t head) {
    float from_start = 1;
    for (int i = 0; i < count_; ++i) {
      const float decay = decay_of(op_, first_ + i, head);
      from_start = flushed(from_start * decay);
      from_start_[i] = from_start;
      for (int j = 0; j < i; ++j) between_[i][j] = flushed(between_[i - 1][j] * decay);
      between_[i][i] = 1;
    }
  }

  void attend(int64_t head) {
    find_decays(head);
    for (int i = 0; i < count_; ++i) {
      read_row(op_.type, op_.value, value_place(op_, first_ + i, head), values_ + i * value_width_, op_.value_size);
    }
    for (int column = 0; column < op_.value_size; column += kStrip) {
      float* state = strip(head, column);
      multiply<kStrip>({rows_, key_width_, state, recalled_[0], product_rows(), op_.key_size, nullptr});
      op_.beta ? solve<true>(head, column) : solve<false>(head, column);
      multiply<kStrip>({keys_by_size_, kChunk, updates_[0], state, op_.key_size, count_, &from_start_[count_ - 1]});
    }
    for (int i = 0; i < count_; ++i) {
      write_row(op_.type, values_ + i * value_width_, op_.output, value_place(op_, first_ + i, head), op_.value_size);
    }
  }

  // Finds one strip of u by forward substitution, and puts the outputs in the place of the values.
  template <bool Delta>
  KVPLUG_KERNEL void solve(int64_t head, int column) {
    const int count = count_;
    for (int i = 0; i < count; ++i) {
      float* value = values_ + i * value_width_ + column;
      Floats output[kStripVectors], update[kStripVectors];
      KVPLUG_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        output[v] = load(recalled_[i] + v * kLanes) * from_start_[i];
        update[v] = load(value + v * kLanes);
        if (Delta) update[v] -= load(recalled_[count + i] + v * kLanes) * from_start_[i];
      }
      KVPLUG_ROLLED for (int j = 0; j < i; ++j) {
        KVPLUG_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          const Floats earlier = load(updates_[j] + v * kLanes);
          output[v] += earlier * (scores_[i][j] * between_[i][j]);
          if (Delta) update[v] -= earlier * (scores_[count + i][j] * between_[i][j]);
        }
      }
      const float beta = Delta ? op_.beta[(first_ + i) * op_.value_heads + head] : 1;
      KVPLUG_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        update[v] *= beta;
        store(updates_[i] + v * kLanes, update[v]);
        store(value + v * kLanes, output[v] + update[v] * scores_[i][i]);
      }
    }
    for (int j = 0; j < count; ++j) {
      const float decay = between_[count - 1][j];
      KVPLUG_UNROLL for (int at = 0; at < kStrip; at += kLanes) store(updates_[j] + at, load(updates_[j] + at) * decay);
    }
  }

  const LinearAttention& op_;
  const Run& run_;
  const int64_t key_head_, key_width_, value_width_;
  int64_t first_ = 0;  // the chunk's first token
  int count_ = 0;      // of its tokens

  float* const rows_;          // [2 * count][key_width]: the queries, and then the keys
  float* const keys_by_size_;  // [key_size][kChunk]
  float* const values_;        // [kChunk][value_width]
  float* const states_;        // [heads][strips][key_size][kStrip]

  alignas(64) float scores_[2 * kChunk][kChunk];    // of each of `rows_` with each key
  alignas(64) float recalled_[2 * kChunk][kStrip];  // each of `rows_` times a strip of the state
  alignas(64) float updates_[kChunk][kStrip];       // u
  alignas(64) float between_[kChunk][kChunk];       // d
  float from_start_[kChunk];                        // g
};

void run(const LinearAttention& op, const Run& run, float* scratch) { Chunks(op, run, scratch).run(); }

}  // namespace prefill
}  // namespace
}  // namespace kvplug::cpu::recurrent
