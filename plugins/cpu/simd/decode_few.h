// The sweep for up to 8 query rows of a KV head, where reading costs about as much as the arithmetic.
#pragma once

#include "cpu/simd/decode_few_matmul.h"

namespace kvplug::cpu {
namespace {
namespace decode::few {

constexpr int kMaxRows = 8;

// The prefetch distance, which is enough to cover the latency of memory.
constexpr int ahead_bytes(int rows) { return kPrefetchesToL1 ? 4096 : rows == 1 ? 8192 : 16384; }

class Sweep {
 public:
  using Piece = Floats;
  static constexpr int kRowsTogether = 1;

  static constexpr Groups query_groups(int rows) { return {rows, kAccumulators / 2}; }
  static int streams(const Pass&) { return kRun; }

  Sweep(const Pass& pass, const PagedRows& cache, float* staging)
      : pass_(pass),
        size_(cache.padded_size),
        type_(cache.size == size_ ? cache.type : ElementType::float32),
        route_(pass, cache, kRun, ahead_bytes(pass.rows)),
        converter_(cache, type_ == ElementType::float8_e4m3fn ? ElementType::float16 : type_, staging) {}

  float scale() const { return converter_.scale(); }

  KVPLUG_INLINE void start(const char* const* slots, int count) const { route_.start(slots, count); }

  void score(const char* const* slots, int count, const float* queries, float* scores) const {
    choose([&]<class T, int Rows>(T, Constant<Rows>) {
      pass_.paired ? score<PairOr<T>, Rows>(slots, count, queries, scores)
                   : score<T, Rows>(slots, count, queries, scores);
    });
  }

  void multiply_values(const char* const* slots, int count, const float* weights, float* weighted) const {
    choose([&]<class T, int Rows>(T, Constant<Rows>) { multiply_values<T, Rows>(slots, count, weights, weighted); });
  }

 private:
  // Fp8 goes through a buffer of float16, because that conversion can use twice as many lanes. Other types are read in
  // place, unless a head needs padding.
  template <class T>
  using Staged = std::conditional_t<std::is_same_v<T, Fp8>, Half, T>;

  template <class Use>
  KVPLUG_INLINE void choose(Use use) const {
    with_type(type_, [&](auto type) { with_constant<kMaxRows>(pass_.rows, [&](auto rows) { use(type, rows); }); });
  }

  // Calls multiply(constant size of a group, its first row, cache rows, first slot, lookahead) for each visit and
  // group.
  template <class T, int Rows, class Multiply>
  KVPLUG_INLINE void run(const char* const* slots, int count, Multiply multiply) const {
    static constexpr Groups groups = query_groups(Rows);
    static_assert(groups.count <= 2);
    const Route route = route_;
    route.follow(slots, count, [&](HeadRows stored, HeadRows later_rows, int64_t head, int64_t slot) {
      const HeadRows rows = converter_(stored, kRun);
      Lookahead<T, groups.count> later{later_rows};
      multiply(Constant<groups.small>{}, head * Rows, rows, slot, later);
      if constexpr (groups.count > 1) {
        multiply(Constant<groups.size(1)>{}, head * Rows + groups.small, rows, slot, later);
      }
      later.finish(route.bytes);
    });
  }

  template <class T, int Rows>
  KVPLUG_KERNEL void score(const char* const* slots, int count, const float* queries, float* scores) const {
    const int64_t size = size_;
    run<T, Rows>(slots, count, [&]<int N>(Constant<N>, int64_t row, HeadRows rows, int64_t slot, auto& later) {
      few::score<Staged<T>, N>(rows, size, queries + row * size, scores + row * kTileKeys + slot, later);
    });
  }

  template <class T, int Rows>
  KVPLUG_KERNEL void multiply_values(const char* const* slots, int count, const float* weights, float* weighted) const {
    const int64_t size = size_;
    run<T, Rows>(slots, count, [&]<int N>(Constant<N>, int64_t row, HeadRows rows, int64_t slot, auto& later) {
      few::multiply_values<Staged<T>, N>(rows, size, weights + row * kTileKeys + slot, weighted + row * size, later);
    });
  }

  const Pass& pass_;
  const int64_t size_;
  const ElementType type_;
  const Route route_;
  const Converter converter_;
};

}  // namespace decode::few
}  // namespace
}  // namespace kvplug::cpu
