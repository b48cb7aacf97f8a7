// Decode's two products where each KV head has one query row, so that reading is the only cost.
//
// They go straight through a few whole cache rows at a time. The hardware then fetches ahead by itself, which it does
// faster than any requests of ours.
#pragma once

#include "cpu/simd/pages.h"
#include "cpu/simd/products.h"

namespace kvplug::cpu {
namespace {
namespace decode::ungrouped {

constexpr int kStreams = 8;
constexpr int kNearBytes = 1024;  // a request this far ahead only carries a stream into its next page

bool is_long_stream(const PagedRows& cache, int heads) {
  const int64_t bytes = cache.size * element_bytes(cache.type);
  return cache.type != ElementType::float8_e4m3fn && bytes % kLineBytes == 0 && cache.head_bytes == bytes &&
         heads * bytes >= kNearBytes;
}

bool takes(const Pass& pass) {
  return pass.rows == 1 && !pass.rotary.size && is_long_stream(pass.keys, pass.heads) &&
         is_long_stream(pass.values, pass.heads);
}

// Calls visit(d) for each vector of a head, and passes it.
template <class T, class Visit>
KVPLUG_INLINE void walk_head(const char* const* rows, int64_t& d, int64_t size, Visit visit) {
  for (const int64_t end = d + size; d < end;) {
    KVPLUG_UNROLL for (int i = 0; i < kStreams; ++i) prefetch(rows[i] + d * sizeof(T) + kNearBytes);
    KVPLUG_UNROLL for (size_t at = 0; at < kLineBytes; at += kLanes * sizeof(T), d += kLanes) visit(d);
  }
}

// scores[head][slot] = query . key
template <class T>
KVPLUG_KERNEL void score(const Pass& pass, const char* const* slots, int count, float* scores) {
  const float* queries = pass.queries;
  for (int slot = 0; slot < count; slot += kStreams) {
    const char* rows[kStreams];
    KVPLUG_UNROLL for (int i = 0; i < kStreams; ++i) rows[i] = slots[slot + i];
    for (int64_t head = 0, d = 0; head < pass.heads; ++head) {
      Floats sums[1][kStreams] = {};
      walk_head<T>(rows, d, pass.keys.size, [&](int64_t d) {
        outer_product<T>(
            sums, [&](int) { return load(queries + d); },
            [&](int i) { return load(reinterpret_cast<const T*>(rows[i]) + d); });
      });
      KVPLUG_UNROLL for (int i = 0; i < kStreams; i += 4) {
        const Floats pairs[] = {add_pairs(sums[0][i], sums[0][i + 1]), add_pairs(sums[0][i + 2], sums[0][i + 3])};
        write(scores + head * kTileKeys + slot + i, fold_sum(add_pairs(pairs[0], pairs[1])) * pass.score_scale);
      }
    }
  }
}

// weighted[head] += the sum of weights[head][slot] * value
template <class T>
KVPLUG_KERNEL void weigh(const Pass& pass, const char* const* slots, int count, const float* weights) {
  float* weighted = pass.weighted;
  for (int slot = 0; slot < count; slot += kStreams) {
    const char* rows[kStreams];
    KVPLUG_UNROLL for (int i = 0; i < kStreams; ++i) rows[i] = slots[slot + i];
    for (int64_t head = 0, d = 0; head < pass.heads; ++head) {
      Floats factors[kStreams];
      KVPLUG_UNROLL for (int i = 0; i < kStreams; ++i) factors[i] = splat(weights[head * kTileKeys + slot + i]);
      walk_head<T>(rows, d, pass.values.size, [&](int64_t d) {
        Floats sum = load(weighted + d);
        KVPLUG_UNROLL for (int i = 0; i < kStreams; ++i) {
          sum += factors[i] * load(reinterpret_cast<const T*>(rows[i]) + d);
        }
        store(weighted + d, sum);
      });
    }
  }
}

void score_tile(const Pass& pass, const char* const* slots, int count, float* scores) {
  with_type(pass.keys.type, [&]<class T>(T) {
    if constexpr (!std::is_same_v<T, Fp8>) (pass.paired ? score<PairOr<T>> : score<T>)(pass, slots, count, scores);
  });
}

void weigh_tile(const Pass& pass, const char* const* slots, int count, const float* weights) {
  with_type(pass.values.type, [&]<class T>(T) {
    if constexpr (!std::is_same_v<T, Fp8>) weigh<T>(pass, slots, count, weights);
  });
}

}  // namespace decode::ungrouped
}  // namespace
}  // namespace kvplug::cpu
