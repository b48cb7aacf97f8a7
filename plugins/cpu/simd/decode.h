// Attention for a few query rows. Each cache row comes from memory once for its whole head group.
#pragma once

#include "cpu/simd/decode_sweep.h"
#include "cpu/simd/decode_ungrouped.h"
#include "cpu/simd/softmax.h"

namespace kvplug::cpu {
namespace {
namespace decode {

// A row's maximum may lag this far behind its scores, so that its sums are seldom rescaled.
constexpr float kHeadroom = 8;

// A tile is read as streams through equal parts of it, which memory serves faster than one. The hardware follows one
// stream in a page, so short rows make fewer.
int stream_count(const Pass& pass) {
  if (ungrouped::takes(pass)) return ungrouped::kStreams;
  return smaller(run_length(pass), pass.keys.row_bytes * (kTileKeys / 16) >= 4096 ? 16 : 8);
}

// A tile's keys in the order of reading, which is also the order of their scores.
struct Order {
  int64_t first;
  int keys, slots, streams;

  Order(const Pass& pass, int64_t first)
      : first(first),
        keys(int(smaller<int64_t>(kTileKeys, pass.end - first))),
        slots(int(round_up(keys, 16))),
        streams(stream_count(pass)) {}

  int stream() const { return slots / streams; }
  int slot(int key) const { return key % stream() * streams + key / stream(); }

  void locate(const PagedRows& cache, const char** to) const {
    RowTile tile;
    tile.locate(cache, first, first + keys);
    for (int row = 0, rows = stream(); row < rows; ++row) {
      for (int i = 0; i < streams; ++i) *to++ = tile.rows[i * rows + row];
    }
  }
};

int64_t query_stride(const Pass& pass) { return pass.keys.padded_size + pass.rotary.padded_size; }

// Floats from the start of the scratch memory.
struct Scratch {
  int64_t rows;
  int64_t scores = 0;  // [rows][kTileKeys], and then the weights
  int64_t sums;        // [rows][kLanes]
  int64_t queries, staging, end;

  explicit Scratch(const Pass& pass)
      : rows(int64_t(pass.heads) * padded_rows(pass)),
        sums(scores + rows * kTileKeys),
        queries(sums + rows * kRowPadding),
        staging(queries + rows * query_stride(pass)),
        end(staging + kLongRun * larger<int64_t>(query_stride(pass), pass.values.padded_size)) {}
};

class Decoder {
 public:
  Decoder(const Pass& pass, float* scratch, const Scratch& at)
      : pass_(pass),
        is_ungrouped_(ungrouped::takes(pass)),
        head_rows_(padded_rows(pass)),
        scores_(scratch + at.scores),
        sums_(scratch + at.sums),
        queries_(scratch + at.queries),
        keys_(pass, pass.keys, true, scratch + at.staging),
        rotary_(pass, pass.rotary, true, scratch + at.staging),
        values_(pass, pass.values, false, scratch + at.staging) {}

  void run() {
    // One list, so that prefetching runs on from the keys into the values, and from those into the next keys.
    const char* slots[3 * kTileKeys + kLongRun];
    Order order(pass_, pass_.begin);
    order.locate(pass_.keys, slots);
    keys_.start(slots, order.slots);
    start();
    while (order.keys) {
      const Order next(pass_, order.first + order.keys);
      const char **values = slots + order.slots, **next_keys = values + order.slots;
      order.locate(pass_.values, values);
      next.locate(pass_.keys, next_keys);
      for (int slot = next.slots; slot < kTileKeys + kLongRun; ++slot) next_keys[slot] = values[0];

      score_tile(keys_, slots, order.slots, 0);
      if (pass_.rotary.size) {
        order.locate(pass_.rotary, slots);
        score_tile(rotary_, slots, order.slots, pass_.keys.padded_size);
      }
      for (int head = 0; head < pass_.heads; ++head) {
        for (int row = 0; row < pass_.rows; ++row) softmax(head, row, order);
      }
      weigh_tile(values, order.slots);
      std::memmove(slots, next_keys, next.slots * sizeof *slots);
      order = next;
    }
    finish();
  }

 private:
  void start() {
    const int64_t rows = int64_t(pass_.heads) * pass_.rows;
    has_many_rows(pass_) ? interleave_queries<Quad>() : interleave_queries<Floats>();
    fill(sums_, rows * kLanes, 0);
    fill(pass_.maxima, rows, kNoMaximum);
    fill(pass_.weighted, rows * pass_.values.padded_size, 0);
  }

  // A group's queries alternate by pieces, so that one pointer walks them all.
  template <class Piece>
  void interleave_queries() {
    constexpr int piece = sizeof(Piece) / sizeof(float);
    const int64_t stride = query_stride(pass_);
    const Groups groups = query_groups(pass_);
    float* to = queries_;
    for (int head = 0; head < pass_.heads; ++head) {
      for (int group = 0, first = 0; group < groups.count; ++group) {
        const int end = first + groups.size(group) * rows_together(pass_);
        const float* from = pass_.queries + head * pass_.rows * stride;
        const int last = pass_.rows - 1;  // which the padding repeats
        for (int64_t d = 0; d < stride; d += piece) {
          for (int row = first; row < end; ++row, to += piece)
            write(to, read<Piece>(from + smaller(row, last) * stride + d));
        }
        first = end;
      }
    }
  }

  // Of the part of the keys that starts at element `skipped`.
  void score_tile(const Sweep& sweep, const char* const* slots, int count, int skipped) {
    if (is_ungrouped_) return ungrouped::score_tile(pass_, slots, count, scores_);
    const int64_t stride = query_stride(pass_);
    sweep.run(slots, count, pass_.score_scale * sweep.scale(), skipped,
              [&](Product score, const Visit& visit, int64_t head, int row, int rows, int slot) {
                const int64_t at = head * head_rows_ + row;
                score(visit, queries_ + at * stride + skipped * rows, scores_ + at * kTileKeys + slot);
              });
  }

  // Turns a row's scores into weights.
  KVPLUG_INLINE void softmax(int64_t head, int head_row, const Order& order) {
    float* scores = scores_ + (head * head_rows_ + head_row) * kTileKeys;
    const int64_t row = head * pass_.rows + head_row;
    const int count = order.slots;
    cap_scores(scores, count, pass_.softcap);
    const auto hide = [&](int key) { scores[order.slot(key)] = kHidden; };
    for_unseen_keys(pass_.masks[head_row], order.first, order.keys, hide);
    for (int key = order.keys; key < count; ++key) hide(key);

    Floats best = load(scores), sum = load(sums_ + row * kLanes);
    for (int k = kLanes; k < count; k += kLanes) best = larger(best, load(scores + k));
    float maximum = pass_.maxima[row];
    if (const float found = lane_max(best); found > maximum + kHeadroom) {
      const Floats shrink = exp2(splat(maximum - found));
      float* weighted = pass_.weighted + row * pass_.values.padded_size;
      for (int d = 0; d < pass_.values.size; d += kLanes) store(weighted + d, load(weighted + d) * shrink);
      sum *= shrink;
      pass_.maxima[row] = maximum = found;
    }
    for (int k = 0; k < count; k += kLanes) {
      const Floats weight = exp2(load(scores + k) - maximum);
      store(scores + k, weight);
      sum += weight;
    }
    store(sums_ + row * kLanes, sum);
  }

  void weigh_tile(const char* const* slots, int count) {
    if (is_ungrouped_) return ungrouped::weigh_tile(pass_, slots, count, scores_);
    values_.run(slots, count, 1, false, [&](Product weigh, const Visit& visit, int64_t head, int row, int, int slot) {
      weigh(visit, scores_ + (head * head_rows_ + row) * kTileKeys + slot,
            pass_.weighted + (head * pass_.rows + row) * visit.size);
    });
  }

  void finish() {
    const int64_t rows = int64_t(pass_.heads) * pass_.rows;
    for (int64_t row = 0; row < rows; ++row) pass_.sums[row] = lane_sum(load(sums_ + row * kLanes));
    if (const float scale = values_.scale(); scale != 1) {
      for (int64_t i = 0; i < rows * pass_.values.padded_size; ++i) pass_.weighted[i] *= scale;
    }
  }

  const Pass& pass_;
  const bool is_ungrouped_;
  const int head_rows_;  // of the scores and the queries
  float *const scores_, *const sums_, *const queries_;
  const Sweep keys_, rotary_, values_;
};

int64_t scratch_floats(const Pass& pass) { return Scratch(pass).end; }

void run(const Pass& pass, float* scratch) { Decoder(pass, scratch, Scratch(pass)).run(); }

}  // namespace decode
}  // namespace
}  // namespace kvplug::cpu
