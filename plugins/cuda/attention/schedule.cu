// The split-K scheduler. It reads a step's lengths, which the host never sees, and writes work items sized so that all
// attention blocks finish together. Each block of this kernel fills one queue.
//
// Costs are counted in key tiles. A wave is the number of items that fill the GPU once, and a share is the step's cost
// divided by that number. Items of the first wave cost up to a share, and sequences of more than two shares go first.
// Later items get smaller as less work is left after them.
#include "attention/tile.cuh"

constexpr int kThreads = 256, kMaxSplits = 32767;

// The planner's settings for one queue: QueueRule in plans/schedule.py.
struct QueueRule {
  int min_rows, max_rows;  // of the sequences that the queue takes
  int tile_rows, tile_keys;
  int first_wave;    // the items that blocks read without knowing whether they are used
  int wave;          // the items that fill the card once
  int split_budget;  // split tiles make no more items than this
  int min_keys;      // of a split, once there are too many for one block to merge
  float key_cost;
  float split_cost;    // of starting one more item
  float partial_cost;  // of writing and merging a split's result
  float min_slack;
  int sorts;       // whether to sort the items by their number of keys, which pays for prefills
  int semaphores;  // to set to 0
};

struct Params {
  const int* seq_lens;
  const int* cu_seqlens_q;
  const int* cu_seqlens_k;  // MLAPrefill has these two, and no seq_lens
  const int* cache_offsets;
  WorkItem* items[2];
  Counters* counters[2];
  Step step;
  int max_length, packed_keys;
  QueueRule rules[2];

  INLINE const QueueRule& rule() const { return rules[blockIdx.x]; }
};

struct Sums {
  u64 before, total;
};

// A prefix sum over the block: returns the sum of the earlier threads' values, and that of all.
INLINE Sums block_sums(u64 value) {
  __shared__ u64 warp_totals[kThreads / 32];
  u64 through = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u64 earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane_index() >= distance) through += earlier;
  }
  __syncthreads();
  if (lane_index() == 31) warp_totals[warp_index()] = through;
  __syncthreads();
  Sums sums{through - value, 0};
#pragma unroll
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (warp < warp_index()) sums.before += warp_totals[warp];
    sums.total += warp_totals[warp];
  }
  return sums;
}

// Returns how many of cu_seqlens_q's values come before the first bad one.
INLINE int count_good_bounds(const Params& p) {
  __shared__ int good;
  if (threadIdx.x == 0) good = p.step.batch + 1;
  __syncthreads();
  for (int i = threadIdx.x; i <= p.step.batch; i += kThreads) {
    const int bound = p.cu_seqlens_q[i];
    if (i ? bound < p.cu_seqlens_q[i - 1] || bound > p.step.tokens : bound != 0) atomicMin(&good, i);
  }
  __syncthreads();
  return good;
}

struct Sequence {
  WorkItem item;
  u32 row_tiles, key_tiles, max_splits;

  // Starting an item takes about as long as a key tile.
  INLINE u64 cost() const { return u64{row_tiles} * (key_tiles + 1); }

  // Returns the number of splits of at most `size`, or of at least `size`, limited to what is worthwhile.
  INLINE u32 splits_within(float size) const { return clamped(ceil_div<u32>(key_tiles, fminf(size, 1 << 30))); }
  INLINE u32 splits_of_at_least(float size) const { return clamped(__fdividef(key_tiles + 1, size)); }
  INLINE u32 clamped(u32 splits) const { return max(min(splits, max_splits), 1u); }

  // Returns two counts in one word, so that one prefix sum adds both: all items (low half), and those that leave a
  // partial result (high half). The cap is larger than any split budget.
  INLINE u64 items() const {
    const u64 partials = min(u64{row_tiles} * item.splits, 1ull << 20);
    return item.splits > 1 ? partials << 32 | partials : row_tiles;
  }
};

// Returns a sequence's number of keys, or -1 if its indices are bad.
INLINE int count_keys(const Params& p, int b, int queries) {
  if (!p.cu_seqlens_k) {
    const int length = p.seq_lens[b];
    return length >= (p.step.causal ? queries : 0) && length <= p.max_length ? length : -1;
  }
  const int first = p.cu_seqlens_k[b], end = p.cu_seqlens_k[b + 1];
  const int offset = p.cache_offsets ? p.cache_offsets[b] : 0;
  if ((b ? first < 0 : first != 0) || end < first || end > p.packed_keys) return -1;
  return offset >= 0 && offset <= p.max_length - (end - first) ? end - first : -1;
}

// Describes sequence `b`, or returns an empty one if it belongs to the other queue. The tokens after the last good
// bound count as one more sequence, so that every row of the output is written once.
INLINE Sequence describe(const Params& p, int good_bounds, int b) {
  const Step& step = p.step;
  const int rest = max(good_bounds - 1, 0);
  if (b > rest) return {};

  WorkItem item{good_bounds > step.batch ? Kind::kPadding : Kind::kBadIndex, b, good_bounds ? p.cu_seqlens_q[b] : 0};
  item.count = (b < rest ? p.cu_seqlens_q[b + 1] : step.tokens) - item.first_token;
  if (b < rest) {
    const int length = count_keys(p, b, item.count);
    item.kind = length >= 0 ? Kind::kSequence : Kind::kBadIndex;
    item.length = max(length, 0);
  }
  const QueueRule& rule = p.rule();
  const u32 rows = item.count * step.group;
  const u32 tile_rows = min(rows, u32(rule.tile_rows));
  if (rows < rule.min_rows || rows > rule.max_rows) return {};
  const u32 keys = step.window ? min(u32(item.length), step.window + (tile_rows - 1) / step.group) : item.length;
  const u32 key_tiles = ceil_div<u32>(keys, rule.tile_keys);
  // Past this many splits, the merge takes longer than splitting saves. Once it is a tree, its time hardly grows.
  const u32 worthwhile = sqrtf(__fdividef(keys * rule.key_cost, tile_rows));
  const u32 in_groups = min(max(keys / rule.min_keys, kMergedTogether), min(rule.split_budget, kMaxSplits));
  const u32 max_splits = worthwhile < kMergedTogether ? worthwhile : in_groups;
  return {item, ceil_div<u32>(rows, rule.tile_rows), key_tiles, min(key_tiles, max_splits)};
}

// A thread takes every kThreads-th sequence. Most steps have no more, so it keeps its first.
struct Sequences {
  const Params& p;
  int good_bounds;
  Sequence first;

  INLINE int count() const { return max(good_bounds, 1); }
  INLINE Sequence own(int from) const { return from ? describe(p, good_bounds, from + threadIdx.x) : first; }

  template <class Measure>
  INLINE u64 total(Measure measure) const {
    u64 sum = 0;
    for (int from = 0; from < count(); from += kThreads) sum += measure(own(from));
    return block_sums(sum).total;
  }
};

// Returns an item's bucket for the counting sort, from the exponent and top three mantissa bits of its number of keys.
// So there are eight buckets to a doubling, and the longest items have the lowest.
INLINE u32 length_class(const Params& p, const WorkItem& item) {
  const Tile tile(&item, 0, p.step, p.rule().tile_rows, p.rule().tile_keys);
  const float keys = max(tile.keys.end - tile.keys.begin, 1);
  return kThreads - 1 - ((__float_as_uint(keys) - __float_as_uint(1)) >> 20);
}

// Calls visit(item, its place in an unsorted list) for the items of these kThreads sequences, which follow `earlier`.
// All threads take part, however unevenly the sequences share them.
template <class Visit>
INLINE void visit_items(const Sequence& own, Sums items, u64 earlier, Visit visit) {
  __shared__ Sequence sequences[kThreads];
  __shared__ u64 starts[kThreads];
  sequences[threadIdx.x] = own;
  starts[threadIdx.x] = items.before;
  __syncthreads();

  for (u32 i = threadIdx.x; i < u32(items.total); i += kThreads) {
    int owner = 0;
#pragma unroll
    for (int stride = kThreads / 2; stride; stride /= 2) {
      if (u32(starts[owner + stride]) <= i) owner += stride;
    }
    const u32 index = i - u32(starts[owner]);
    WorkItem item = sequences[owner].item;
    // A sequence's last rows see the most keys, so they start first.
    item.row_tile = sequences[owner].row_tiles - 1 - index / item.splits;
    item.split = index % item.splits;
    item.first_partial = u32((earlier + starts[owner]) >> 32) + index - item.split;
    visit(item, u32(earlier) + i);
  }
}

// Chooses each sequence's number of splits.
struct Splitter {
  const Sequences& sequences;
  const QueueRule& rule;
  u64 cost;
  u32 wave;
  float share;
  float slack;  // by how much an item may outlast the share. Less would take more items than it saves.
  float first_size;
  bool is_one_wave;

  INLINE Splitter(const Sequences& sequences, const QueueRule& rule) : sequences(sequences), rule(rule) {
    cost = sequences.total([](const Sequence& sequence) { return sequence.cost(); });
    wave = min(rule.wave, rule.split_budget);
    share = __fdividef(cost, rule.wave);
    slack = fmaxf(sqrtf(share * rule.split_cost / 2), rule.min_slack);
    first_size = fmaxf(share + slack / 2, 1);
    // Items a little too long are better than a second wave.
    is_one_wave = wave >= sequences.total([&](const Sequence& sequence) {
      const u32 splits = sequence.splits_of_at_least(share);
      const bool fits = sequence.splits_within(first_size + rule.partial_cost) <= splits;
      return fits ? u64{sequence.row_tiles} * splits : wave + 1;
    });
  }

  // Visits the items and returns their number, or -1 if the partial results have no room.
  template <class Visit>
  INLINE int make_items(Visit visit) const {
    u64 cost_left = cost, first_items = 0, made = 0;
#pragma unroll 1
    for (int takes_long = !is_one_wave; takes_long >= 0; --takes_long) {
#pragma unroll 1
      for (int from = 0; from < sequences.count(); from += kThreads) {
        Sequence own = sequences.own(from);
        if (is_one_wave) {
          own.item.splits = own.splits_of_at_least(share);
        } else {
          if ((own.key_tiles > 2 * first_size) != takes_long) own = {};
          if (!__syncthreads_or(own.row_tiles)) continue;
          own.item.splits = tapered_splits(own, cost_left, first_items);
        }
        const Sums items = block_sums(own.items());
        if ((made + items.total) >> 32 > rule.split_budget) return -1;
        visit_items(own, items, made, visit);
        made += items.total;
      }
    }
    return u32(made);
  }

  // Returns a sequence's splits in a step of several waves. Blocks fetch items in order, so an item will not finish
  // last if it is no larger than each block's part of the work after it.
  INLINE u32 tapered_splits(const Sequence& own, u64& cost_left, u64& first_items) const {
    const u32 if_first = min(own.splits_within(first_size), max(wave / max(own.row_tiles, 1u), 1u));
    const Sums costs = block_sums(own.cost());
    const Sums items = block_sums(own.row_tiles * if_first);
    const bool is_first = first_items + items.before + own.row_tiles * if_first <= wave;
    const float behind = __fdividef(cost_left - costs.before - own.cost(), rule.wave);
    cost_left -= costs.total;
    first_items += items.total;
    return is_first ? if_first : own.splits_within(behind + slack + 0.5f);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) schedule(const __grid_constant__ Params p) {
  follow_previous_launch();
  const QueueRule& rule = p.rule();
  Counters& counters = *p.counters[blockIdx.x];
  for (int i = threadIdx.x; i < rule.semaphores; i += kThreads) counters.semaphores()[i] = 0;
  // Fetching the lengths together with the bounds saves a trip to memory.
  const int* lengths = p.cu_seqlens_k ? p.cu_seqlens_k : p.seq_lens;
  if (threadIdx.x < p.step.batch) asm volatile("prefetch.global.L2 [%0];" ::"l"(lengths + threadIdx.x));

  const int good_bounds = count_good_bounds(p);
  const Sequences sequences{p, good_bounds, describe(p, good_bounds, threadIdx.x)};
  Splitter splitter(sequences, rule);

  // A counting sort. The order within a class varies from run to run, but no result depends on it.
  __shared__ u32 class_places[kThreads];
  const auto take_place = [&](const WorkItem& item) { return atomicAdd(&class_places[length_class(p, item)], 1); };
  WorkItem* items = p.items[blockIdx.x];
  int count;
  bool has_splits = false;
  // If the partial results do not fit in the workspace, try again with fewer, longer splits.
  for (;; splitter.slack *= 2) {
    if (rule.sorts) {
      class_places[threadIdx.x] = 0;
      if (splitter.make_items([&](const WorkItem& item, u32) { take_place(item); }) < 0) continue;
      __syncthreads();
      class_places[threadIdx.x] = block_sums(class_places[threadIdx.x]).before;
    }
    count = splitter.make_items([&](const WorkItem& item, u32 place) {
      items[rule.sorts ? take_place(item) : place] = item;
      has_splits |= item.splits > 1;
    });
    if (count >= 0) break;
  }
  for (u32 i = count + threadIdx.x; i < rule.first_wave; i += kThreads) items[i] = {};
  has_splits = __syncthreads_or(has_splits);
  if (threadIdx.x == 0) counters = {u32(count * p.step.kv_heads), 0, has_splits};
}
