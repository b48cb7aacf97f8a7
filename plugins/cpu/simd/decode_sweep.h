// Takes one of decode's products through a tile of cache rows.
#pragma once

#include "cpu/simd/decode_products.h"
#include "cpu/simd/rows.h"

namespace kvplug::cpu {
namespace {
namespace decode {

// Enough to cover memory's latency.
constexpr int kAheadBytes = 16384;
constexpr int kLongRun = 64;
constexpr int kFewRows = 8;
constexpr int kManyGroup = 6;

// With many query rows a KV head, arithmetic costs more than reading does.
bool has_many_rows(const Pass& pass) { return pass.rows > kFewRows; }

// The slots of a visit. More of them spread its fixed costs, and fewer are read faster.
int run_length(const Pass& pass) {
  return has_many_rows(pass) ? kLongRun : pass.values.type == ElementType::float32 ? 8 : 16;
}

// Query rows that share a vector, and the rows of a KV head with those that fill its last vector.
int rows_together(const Pass& pass) { return has_many_rows(pass) ? kQuads : 1; }
int padded_rows(const Pass& pass) { return int(round_up(pass.rows, rows_together(pass))); }

// Cuts a count into the fewest groups of at most `most`, as evenly as it can. The small ones come first.
struct Groups {
  int count, small, small_count;

  Groups(int total, int most)
      : count((total + most - 1) / most), small(total / count), small_count(count - total % count) {}

  int size(int group) const { return small + (group >= small_count); }
};

Groups query_groups(const Pass& pass) {
  return {padded_rows(pass) / rows_together(pass), has_many_rows(pass) ? kMostQuadVectors : kMostRows};
}

// A sweep is made of visits: one KV head of a run of slots, then the next head, as they are stored, and after the
// last head the next run.
class Sweep {
 public:
  // `staging` has room for kLongRun padded heads.
  Sweep(const Pass& pass, const PagedRows& cache, bool scores, float* staging)
      : pass_(pass),
        cache_(cache),
        groups_(scores ? query_groups(pass) : Groups(pass.rows, has_many_rows(pass) ? kManyGroup : kMostRows)),
        group_unit_(scores ? rows_together(pass) : 1),
        type_(working_type()),
        run_(run_length(pass)),
        bytes_(cache.size * int(element_bytes(cache.type))),
        ahead_(smaller((kAheadBytes - 1) / (run_ * larger(bytes_, 1)) + 1, kTileKeys / run_ * pass.heads)),
        staging_(staging) {
    for (int large = 0; large < 2; ++large) {
      products_[large] = scores ? scorer(groups_.small + large) : weigher(groups_.small + large);
    }
    for (int slot = 0; slot < run_; ++slot) {
      staged_[slot] = reinterpret_cast<const char*>(staging) + slot * cache.padded_size * element_bytes(type_);
    }
  }

  // What the products must be multiplied by.
  float scale() const { return stages_halves() ? kFp8OverHalf : 1; }

  // Asks for the first visits, which no earlier one does.
  void start(const char* const* slots, int count) const {
    for (int visit = 0; visit < ahead_; ++visit) {
      const int first = visit / pass_.heads * run_;
      const int64_t offset = visit % pass_.heads * cache_.head_bytes;
      for (int at = 0; at < bytes_; at += kLineBytes) {
        for (int slot = first; slot < smaller(count, first + run_); ++slot) prefetch(slots[slot] + offset + at);
      }
    }
  }

  // Calls multiply(product, visit, KV head, first row, rows, first slot) for each visit and group. The slots must go on
  // for kTileKeys + kLongRun past `count`, with the rows that will be read next.
  template <class Multiply>
  KVPLUG_INLINE void run(const char* const* slots, int count, float factor, bool adds, Multiply multiply) const {
    const int64_t vectors = cache_.padded_size / kLanes;
    const int64_t pace = Lookahead::kLine * bytes_ / (kLineBytes * vectors * groups_.count);
    Visit visit{{staged_, 0}, {}, 0, cache_.padded_size, factor, adds};
    int later_slot = ahead_ / pass_.heads * run_, later_head = ahead_ % pass_.heads;
    for (int slot = 0; slot < count; slot += run_) {
      visit.count = smaller(run_, count - slot);
      for (int head = 0; head < pass_.heads; ++head) {
        const HeadRows stored{slots + slot, head * cache_.head_bytes};
        is_staged() ? stage(stored, visit.count) : void(visit.now = stored);
        visit.later = {{slots + later_slot, later_head * cache_.head_bytes}, 0, pace};
        for (int group = 0, row = 0, rows; group < groups_.count; ++group, row += rows) {
          rows = groups_.size(group) * group_unit_;
          multiply(products_[group >= groups_.small_count], visit, head, row, rows, slot);
          visit.later.advance(vectors);
        }
        if (++later_head == pass_.heads) later_head = 0, later_slot += run_;
      }
    }
  }

 private:
  // Rows are read in place, or else converted a visit at a time. Many query rows then share one conversion, and fp8
  // takes its first step on twice as many lanes. A head that ends inside a vector needs padding: what follows it could
  // be NaN, or not be memory.
  ElementType working_type() const {
    if (has_many_rows(pass_) || cache_.size != cache_.padded_size) return ElementType::float32;
    if (cache_.type != ElementType::float8_e4m3fn) return cache_.type;
    return cache_.size % (2 * kLanes) ? ElementType::float32 : ElementType::float16;
  }
  bool is_staged() const { return type_ != cache_.type || cache_.size != cache_.padded_size; }
  bool stages_halves() const { return type_ == ElementType::float16 && is_staged(); }

  KVPLUG_KERNEL void stage(HeadRows stored, int64_t count) const {
    const int64_t size = cache_.size, stride = cache_.padded_size;
    if (stages_halves()) {
      Half* to = reinterpret_cast<Half*>(staging_);
      for (int slot = 0; slot < count; ++slot, to += stride) to_small_halves(stored.at<Fp8>(slot), to, size);
    } else {
      with_type(cache_.type, [&]<class T>(T) {
        float* to = staging_;
        for (int slot = 0; slot < count; ++slot, to += stride) widen_row(stored.at<T>(slot), to, size);
      });
    }
  }

  // Calls pick(a T, constant count), and returns its product.
  template <int Most, class Pick>
  Product choose(int count, Pick pick) const {
    Product chosen = nullptr;
    with_type(type_, [&]<class T>(T) {
      if constexpr (!std::is_same_v<T, Fp8>) with_constant<Most>(count, [&](auto n) { chosen = pick(T{}, n); });
    });
    return chosen;
  }

  Product scorer(int count) const {
    if (has_many_rows(pass_)) {
      return choose<kMostQuadVectors>(count, [&]<int N>(auto, Constant<N>) {
        return pass_.paired ? score_quads<PairOr<float>, N> : score_quads<float, N>;
      });
    }
    return choose<kMostRows>(
        count, [&]<class T, int N>(T, Constant<N>) { return pass_.paired ? score<PairOr<T>, N> : score<T, N>; });
  }

  Product weigher(int count) const {
    return choose<kMostRows>(count, []<class T, int N>(T, Constant<N>) { return &weigh<T, N>; });
  }

  const Pass& pass_;
  const PagedRows& cache_;
  const Groups groups_;
  const int group_unit_;    // rows
  const ElementType type_;  // that the products read
  const int run_, bytes_;
  const int ahead_;  // visits from the one in use to the one being fetched
  float* const staging_;
  const char* staged_[kLongRun];
  Product products_[2];  // for the small groups, and the large
};

}  // namespace decode
}  // namespace
}  // namespace kvplug::cpu
