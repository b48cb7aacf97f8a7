// What decode's two kinds of sweep share.
//
// A sweep is one matmul (queries times keys, or weights times values) over a tile of cache rows. It is a series of
// visits in storage order: a visit is one KV head of a run of slots, and after the last head comes the next run. Each
// visit prefetches the rows of a later one at the pace at which it uses its own, because prefetches in bursts stall the
// loads behind them, and leave memory idle in between.
#pragma once

#include "cpu/simd/pages.h"
#include "cpu/simd/rows.h"

namespace kvplug::cpu {
namespace {
namespace decode {

// A sweep's slots go on for kTileKeys + kLongRun past its own, with the rows that will be read next.
constexpr int kLongRun = kPrefetchesToL1 ? 16 : 64;

// One KV head of some cache rows.
struct HeadRows {
  const char* const* slots;
  int64_t offset;

  template <class T = char>
  KVPLUG_INLINE const T* at(int64_t slot) const {
    return reinterpret_cast<const T*>(slots[slot] + offset);
  }
};

// Cuts a count into the fewest groups of at most `limit`, as evenly as it can. The small ones come first.
struct Groups {
  int count, small, small_count;

  constexpr Groups(int total, int limit)
      : count((total + limit - 1) / limit), small(total / count), small_count(count - total % count) {}

  constexpr int size(int group) const { return small + (group >= small_count); }
};

// The order of a sweep's visits.
struct Route {
  int run, heads;
  int64_t head_bytes, bytes;  // to the next head, and of one
  int ahead;                  // visits from the one in use to the one being fetched

  Route(const Pass& pass, const PagedRows& cache, int run, int ahead_bytes)
      : run(run),
        heads(pass.heads),
        head_bytes(cache.head_bytes),
        bytes(cache.size * element_bytes(cache.type)),
        ahead(
            int(smaller<int64_t>((ahead_bytes - 1) / (run * larger<int64_t>(bytes, 1)) + 1, kTileKeys / run * heads))) {
  }

  // Prefetches the first visits, since no earlier visit does.
  KVPLUG_INLINE void start(const char* const* slots, int count) const {
    for (int visit = 0; visit < ahead; ++visit) {
      const int first = visit / heads * run;
      const HeadRows rows{slots, visit % heads * head_bytes};
      for (int at = 0; at < bytes; at += kLineBytes) {
        for (int slot = first; slot < smaller(count, first + run); ++slot) prefetch(rows.at(slot) + at);
      }
    }
  }

  // Calls visit(its rows, the later rows, KV head, first slot).
  template <class Visit>
  KVPLUG_INLINE void follow(const char* const* slots, int count, Visit visit) const {
    const char* const* later_slots = slots + ahead / heads * run;
    int64_t later_head = ahead % heads;
    for (int64_t slot = 0; slot < count; slot += run) {
      for (int64_t head = 0; head < heads; ++head) {
        visit(HeadRows{slots + slot, head * head_bytes}, HeadRows{later_slots, later_head * head_bytes}, head, slot);
        if (++later_head == heads) {
          later_head = 0;
          later_slots += run;
        }
      }
    }
  }
};

// Provides a visit's rows as `type`, in place or converted into a buffer. A head that ends inside a vector is padded,
// since what follows it could be NaN or unmapped memory.
class Converter {
 public:
  // `buffer` holds kLongRun padded heads. Only fp8 becomes float16, and all else float32.
  Converter(const PagedRows& cache, ElementType type, float* buffer)
      : cache_(cache), type_(type), converts_(type != cache.type || cache.size != cache.padded_size), buffer_(buffer) {
    for (int slot = 0; converts_ && slot < kLongRun; ++slot) {
      slots_[slot] = reinterpret_cast<const char*>(buffer) + slot * cache.padded_size * element_bytes(type);
    }
  }

  // The factor that results must be multiplied by, to undo the conversion's scaling.
  float scale() const { return converts_ && type_ == ElementType::float16 ? kFp8OverHalf : 1; }

  KVPLUG_INLINE HeadRows operator()(HeadRows stored, int64_t count) const {
    if (!converts_) return stored;
    convert(stored, count);
    return {slots_, 0};
  }

 private:
  KVPLUG_KERNEL void convert(HeadRows stored, int64_t count) const {
    const int64_t size = cache_.size, stride = cache_.padded_size;
    if (type_ == ElementType::float16) {
      Half* to = reinterpret_cast<Half*>(buffer_);
      for (int slot = 0; slot < count; ++slot, to += stride) to_small_halves(stored.at<Fp8>(slot), to, size);
    } else {
      with_type(cache_.type, [&]<class T>(T) {
        float* to = buffer_;
        for (int slot = 0; slot < count; ++slot, to += stride) upcast_row(stored.at<T>(slot), to, size);
      });
    }
  }

  const PagedRows& cache_;
  const ElementType type_;
  const bool converts_;
  float* const buffer_;
  const char* slots_[kLongRun];
};

}  // namespace decode
}  // namespace
}  // namespace kvplug::cpu
