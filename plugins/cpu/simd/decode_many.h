// The sweep for more than 8 query rows of a KV head, where the arithmetic costs more than reading. Each visit's cache
// rows are converted to float32 once, for all the query rows.
#pragma once

#include "cpu/simd/decode_many_matmul.h"

namespace kvplug::cpu {
namespace {
namespace decode::many {

constexpr int kAheadBytes = kPrefetchesToL1 ? 4096 : 16384;

class Sweep {
 public:
  using Piece = Quad;
  static constexpr int kRowsTogether = kQuads;

  static Groups query_groups(int rows) { return {(rows + kQuads - 1) / kQuads, kMaxScoreVectors}; }

  // The hardware prefetcher follows one stream in each page of memory, so short rows get fewer streams.
  static int streams(const Pass& pass) { return pass.keys.row_bytes * (kTileKeys / 16) >= 4096 ? 16 : 8; }

  Sweep(const Pass& pass, const PagedRows& cache, float* staging)
      : pass_(pass),
        size_(cache.padded_size),
        route_(pass, cache, kLongRun, kAheadBytes),
        converter_(cache, ElementType::float32, staging) {}

  float scale() const { return converter_.scale(); }

  KVPLUG_INLINE void start(const char* const* slots, int count) const { route_.start(slots, count); }

  void score(const char* const* slots, int count, const float* queries, float* scores) const {
    const auto pick = [&]<int N>(Constant<N>) {
      return pass_.paired ? many::score<PairOr<float>, N> : many::score<float, N>;
    };
    run<kMaxScoreVectors>(slots, count, query_groups(pass_.rows), pick,
                          [&](Matmul score, const Visit& visit, int64_t head, int vector, int64_t slot) {
                            const int64_t row = head * padded_rows() + vector * kQuads;
                            score(visit, queries + row * visit.size, scores + row * kTileKeys + slot);
                          });
  }

  void multiply_values(const char* const* slots, int count, const float* weights, float* weighted) const {
    const auto pick = []<int N>(Constant<N>) { return &many::multiply_values<N>; };
    run<kMaxValueRows>(slots, count, {pass_.rows, kMaxValueRows}, pick,
                       [&](Matmul multiply_values, const Visit& visit, int64_t head, int row, int64_t slot) {
                         multiply_values(visit, weights + (head * padded_rows() + row) * kTileKeys + slot,
                                         weighted + (head * pass_.rows + row) * visit.size);
                       });
  }

 private:
  int64_t padded_rows() const { return round_up(pass_.rows, kQuads); }

  // Calls multiply(pick(constant size of a group), visit, KV head, start of the group, first slot) for each visit and
  // group.
  template <int Max, class Pick, class Multiply>
  KVPLUG_INLINE void run(const char* const* slots, int count, Groups groups, Pick pick, Multiply multiply) const {
    Matmul matmuls[2];  // for the small groups, and the large
    for (int large = 0; large < 2; ++large) {
      with_constant<Max>(groups.small + large, [&](auto size) { matmuls[large] = pick(size); });
    }
    const int64_t vectors = size_ / kLanes;
    const int64_t pace = Lookahead::kLine * route_.bytes / (kLineBytes * vectors * groups.count);
    route_.follow(slots, count, [&](HeadRows rows, HeadRows later, int64_t head, int64_t slot) {
      const int64_t run = smaller<int64_t>(kLongRun, count - slot);
      Visit visit{converter_(rows, run), {later, 0, pace}, run, size_};
      for (int group = 0, first = 0; group < groups.count; first += groups.size(group++)) {
        multiply(matmuls[group >= groups.small_count], visit, head, first, slot);
        visit.later.advance(vectors);
      }
    });
  }

  const Pass& pass_;
  const int64_t size_;
  const Route route_;
  const Converter converter_;
};

}  // namespace decode::many
}  // namespace
}  // namespace kvplug::cpu
