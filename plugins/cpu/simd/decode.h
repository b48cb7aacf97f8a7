// Decode: attention for a few query rows, with an online softmax over tiles of keys. Each cache row is read from memory
// once for its whole group of heads.
#pragma once

#include "cpu/simd/decode_few.h"
#include "cpu/simd/decode_many.h"
#include "cpu/simd/softmax.h"

namespace kvplug::cpu {
namespace {
namespace decode {

// A row's maximum may lag this far behind its scores, so that its sums are seldom rescaled.
constexpr float kRescaleThreshold = 8;

// The order in which a tile's keys are read, which is also the order of their scores. A tile is read as several
// interleaved streams over equal parts of it, which memory serves faster than one stream.
struct Order {
  int64_t first;
  int keys, slots, streams;

  Order(const Pass& pass, int64_t first, int streams)
      : first(first),
        keys(int(smaller<int64_t>(kTileKeys, pass.end - first))),
        slots(int(round_up(keys, 16))),
        streams(streams) {}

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

bool has_few_rows(const Pass& pass) { return pass.rows <= few::kMaxRows; }

// The layout of the scratch memory, as offsets in floats.
struct Scratch {
  int64_t rows;
  int64_t scores = 0;     // [rows][kTileKeys], and then the weights
  int64_t rotary_scores;  // the same, if there is such a part
  int64_t sums;           // [rows][kLanes]
  int64_t queries, rotary_queries, staging, end;

  explicit Scratch(const Pass& pass)
      : rows(pass.heads * round_up(pass.rows, has_few_rows(pass) ? 1 : many::kQuads)),
        rotary_scores(scores + rows * kTileKeys),
        sums(rotary_scores + (pass.rotary.size ? rows * kTileKeys : 0)),
        queries(sums + rows * kRowPadding),
        rotary_queries(queries + rows * pass.keys.padded_size),
        staging(rotary_queries + rows * pass.rotary.padded_size),
        end(staging + kLongRun * larger(pass.keys.padded_size + pass.rotary.padded_size, pass.values.padded_size)) {}
};

template <class Sweep>
class Decoder {
 public:
  Decoder(const Pass& pass, float* scratch, const Scratch& at)
      : pass_(pass),
        head_rows_(int(round_up(pass.rows, Sweep::kRowsTogether))),
        scores_(scratch + at.scores),
        rotary_scores_(scratch + at.rotary_scores),
        sums_(scratch + at.sums),
        queries_(scratch + at.queries),
        rotary_queries_(scratch + at.rotary_queries),
        keys_(pass, pass.keys, scratch + at.staging),
        rotary_(pass, pass.rotary, scratch + at.staging),
        values_(pass, pass.values, scratch + at.staging) {}

  void run() {
    // One list, so that prefetching runs on from the keys into the values, and from those into the next keys.
    const char* slots[3 * kTileKeys + kLongRun];
    Order order(pass_, pass_.begin, Sweep::streams(pass_));
    order.locate(pass_.keys, slots);
    keys_.start(slots, order.slots);
    start();
    while (order.keys) {
      const Order next(pass_, order.first + order.keys, order.streams);
      const char** values = slots + order.slots;
      const char** next_keys = values + order.slots;
      order.locate(pass_.values, values);
      next.locate(pass_.keys, next_keys);
      for (int slot = next.slots; slot < kTileKeys + kLongRun; ++slot) next_keys[slot] = values[0];

      keys_.score(slots, order.slots, queries_, scores_);
      if (pass_.rotary.size) {
        order.locate(pass_.rotary, slots);
        rotary_.score(slots, order.slots, rotary_queries_, rotary_scores_);
      }
      scale_scores(order.slots);
      for (int head = 0; head < pass_.heads; ++head) {
        for (int row = 0; row < pass_.rows; ++row) softmax(head, row, order);
      }
      values_.multiply_values(values, order.slots, scores_, pass_.weighted);
      std::memmove(slots, next_keys, next.slots * sizeof *slots);
      order = next;
    }
    finish();
  }

 private:
  void start() {
    const int64_t rows = int64_t(pass_.heads) * pass_.rows;
    interleave_queries(0, pass_.keys.padded_size, queries_);
    interleave_queries(pass_.keys.padded_size, pass_.rotary.padded_size, rotary_queries_);
    fill(sums_, rows * kLanes, 0);
    fill(pass_.maxima, rows, kNoMaximum);
    fill(pass_.weighted, rows * pass_.values.padded_size, 0);
  }

  // Copies the part of each query that starts at element `skipped`. The queries of a group are interleaved piece by
  // piece, so that one pointer walks them all.
  void interleave_queries(int skipped, int size, float* to) {
    using Piece = typename Sweep::Piece;
    constexpr int piece = sizeof(Piece) / sizeof(float);
    const int64_t stride = pass_.keys.padded_size + pass_.rotary.padded_size;
    const Groups groups = Sweep::query_groups(pass_.rows);
    const int last = pass_.rows - 1;  // which the padding repeats
    for (int64_t head = 0; head < pass_.heads; ++head) {
      const float* from = pass_.queries + head * pass_.rows * stride + skipped;
      for (int group = 0, first = 0, end; group < groups.count; ++group, first = end) {
        end = first + groups.size(group) * Sweep::kRowsTogether;
        for (int d = 0; d < size; d += piece) {
          for (int row = first; row < end; ++row, to += piece) {
            write(to, read<Piece>(from + smaller(row, last) * stride + d));
          }
        }
      }
    }
  }

  // Scales the scores, and adds those of the rotary part.
  void scale_scores(int count) {
    const float factor = pass_.score_scale * keys_.scale(), rotary_factor = pass_.score_scale * rotary_.scale();
    const bool has_rotary = pass_.rotary.size;
    if (factor == 1 && !has_rotary) return;
    for (int64_t row = 0; row < int64_t(pass_.heads) * head_rows_; ++row) {
      for (int64_t i = row * kTileKeys, end = i + count; i < end; i += kLanes) {
        const Floats score = load(scores_ + i) * factor;
        store(scores_ + i, has_rotary ? score + load(rotary_scores_ + i) * rotary_factor : score);
      }
    }
  }

  // One step of the online softmax: turns a row's scores into weights, and rescales its sums if its maximum has grown.
  KVPLUG_INLINE void softmax(int64_t head, int head_row, const Order& order) {
    float* scores = scores_ + (head * head_rows_ + head_row) * kTileKeys;
    const int64_t row = head * pass_.rows + head_row;
    const int count = order.slots;
    cap_scores(scores, count, pass_.softcap);
    const auto mask_key = [&](int key) { scores[order.slot(key)] = kMasked; };
    for_masked_keys(pass_.masks[head_row], order.first, order.keys, mask_key);
    for (int key = order.keys; key < count; ++key) mask_key(key);

    Floats best = load(scores);
    Floats sum = load(sums_ + row * kLanes);
    for (int k = kLanes; k < count; k += kLanes) best = larger(best, load(scores + k));
    float maximum = pass_.maxima[row];
    if (const float found = lane_max(best); found > maximum + kRescaleThreshold) {
      const Floats rescale = exp2(splat(maximum - found));
      float* weighted = pass_.weighted + row * pass_.values.padded_size;
      for (int d = 0; d < pass_.values.size; d += kLanes) store(weighted + d, load(weighted + d) * rescale);
      sum *= rescale;
      maximum = found;
      pass_.maxima[row] = maximum;
    }
    for (int k = 0; k < count; k += kLanes) {
      const Floats weight = exp2(load(scores + k) - maximum);
      store(scores + k, weight);
      sum += weight;
    }
    store(sums_ + row * kLanes, sum);
  }

  void finish() {
    const int64_t rows = int64_t(pass_.heads) * pass_.rows;
    for (int64_t row = 0; row < rows; ++row) pass_.sums[row] = lane_sum(load(sums_ + row * kLanes));
    if (const float scale = values_.scale(); scale != 1) {
      for (int64_t i = 0; i < rows * pass_.values.padded_size; ++i) pass_.weighted[i] *= scale;
    }
  }

  const Pass& pass_;
  const int head_rows_;  // of the scores and the queries
  float *const scores_, *const rotary_scores_, *const sums_, *const queries_, *const rotary_queries_;
  const Sweep keys_, rotary_, values_;
};

int64_t scratch_floats(const Pass& pass) { return Scratch(pass).end; }

void run(const Pass& pass, float* scratch) {
  const Scratch at(pass);
  has_few_rows(pass) ? Decoder<few::Sweep>(pass, scratch, at).run() : Decoder<many::Sweep>(pass, scratch, at).run();
}

}  // namespace decode
}  // namespace
}  // namespace kvplug::cpu
