// Turns a step's lengths, which the host never sees, into work items of similar cost. A block fills one queue.
#include "attention/tile.cuh"

constexpr int kThreads = 256;

struct QueueRule {
  int fewest_rows, most_rows;  // of the sequences that the queue takes
  int tile_rows, tile_keys;
  int first_wave;    // the items that blocks read without knowing whether they are used
  int wave;          // the items that fill the card once
  int split_budget;  // split tiles make no more items than this
  int least_share;   // in key tiles: items are no smaller, unless it takes that to fill one wave
  float key_cost;
  int sorts;  // the whole tiles of all sequences by their keys, which is worth its time for prefills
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

// How many of cu_seqlens_q's values come before the first bad one.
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
  u32 row_tiles, key_tiles, most_splits;

  INLINE u64 cost() const { return u64{row_tiles} * key_tiles; }

  // Rounding down keeps all the splits of a step within the budget.
  INLINE void choose_splits(u64 step_cost, int budget) {
    const u64 fair = u64{key_tiles} * budget;
    item.splits = fair < 2 * step_cost || most_splits < 2 ? 1 : min(u64{most_splits}, fair / step_cost);
  }

  // The items that it adds to the front of the list (low word) or to the back (high word).
  INLINE u64 items() const { return item.splits > 1 ? u64{row_tiles} * item.splits : u64{row_tiles} << 32; }
};

// A sequence's keys. Negative if its indices are bad.
INLINE int count_keys(const Params& p, int b, int queries) {
  if (!p.cu_seqlens_k) {
    const int length = p.seq_lens[b];
    return length >= (p.step.causal ? queries : 0) && length <= p.max_length ? length : -1;
  }
  const int first = p.cu_seqlens_k[b], end = p.cu_seqlens_k[b + 1], offset = p.cache_offsets ? p.cache_offsets[b] : 0;
  if ((b ? first < 0 : first != 0) || end < first || end > p.packed_keys) return -1;
  return offset >= 0 && offset <= p.max_length - (end - first) ? end - first : -1;
}

// The tokens after the last good bound count as one more sequence, so that every row of the output is written once.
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
  const u32 rows = item.count * step.group, tile_rows = min(rows, u32(rule.tile_rows));
  if (rows < rule.fewest_rows || rows > rule.most_rows) return {};
  const u32 keys = step.window ? min(u32(item.length), step.window + (tile_rows - 1) / step.group) : item.length;
  const u32 key_tiles = ceil_div<u32>(keys, rule.tile_keys);
  // One block merges all the splits. Past this many, that takes longer than splitting saves.
  const u32 worthwhile = sqrtf(__fdividef(keys * rule.key_cost, tile_rows));
  return {item, ceil_div<u32>(rows, rule.tile_rows), key_tiles, min(key_tiles, worthwhile)};
}

// One of kThreads classes, eight to a doubling of the keys that the tile sees. The longest tiles have the lowest.
INLINE u32 length_class(const Params& p, const WorkItem& item) {
  const Tile tile(&item, 0, p.step, p.rule().tile_rows, p.rule().tile_keys);
  const float keys = max(tile.keys.end - tile.keys.begin, 1);
  return kThreads - 1 - ((__float_as_uint(keys) - __float_as_uint(1)) >> 20);
}

// Calls visit(item, its place in an unsorted list) for the items of these kThreads sequences. All threads take part,
// however unevenly the sequences share them.
template <class Visit>
INLINE u64 visit_items(const Sequence& own, u64 next, Visit visit) {
  __shared__ Sequence sequences[kThreads];
  __shared__ u64 starts[kThreads];
  const auto both = [](u64 counts) { return u32(counts) + u32(counts >> 32); };
  const Sums sums = block_sums(own.items());
  sequences[threadIdx.x] = own;
  starts[threadIdx.x] = sums.before;
  __syncthreads();

  for (u32 i = threadIdx.x; i < both(sums.total); i += kThreads) {
    int owner = 0;
#pragma unroll
    for (int stride = kThreads / 2; stride; stride /= 2) {
      if (both(starts[owner + stride]) <= i) owner += stride;
    }
    const u32 index = i - both(starts[owner]);
    const u64 start = next + starts[owner];
    WorkItem item = sequences[owner].item;
    // A sequence's last rows see the most keys, so they start first.
    item.row_tile = sequences[owner].row_tiles - 1 - index / item.splits;
    item.split = index % item.splits;
    visit(item, (item.splits > 1 ? u32(start) : u32(start >> 32)) + index);
  }
  return next + sums.total;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) schedule(const __grid_constant__ Params p) {
  let_next_kernel_start();
  const QueueRule& rule = p.rule();
  Counters& counters = *p.counters[blockIdx.x];
  for (int i = threadIdx.x; i < rule.split_budget * p.step.kv_heads; i += kThreads) counters.semaphores()[i] = 0;
  // Fetching the lengths together with the bounds saves a trip to memory.
  const int* lengths = p.cu_seqlens_k ? p.cu_seqlens_k : p.seq_lens;
  if (threadIdx.x < p.step.batch) asm volatile("prefetch.global.L2 [%0];" ::"l"(lengths + threadIdx.x));

  const int good_bounds = count_good_bounds(p), sequences = max(good_bounds, 1);
  const Sequence first = describe(p, good_bounds, threadIdx.x);
  const auto sequence = [&](int b) { return b < kThreads ? first : describe(p, good_bounds, b); };

  u64 cost = 0;
  for (int b = threadIdx.x; b < sequences; b += kThreads) cost += sequence(b).cost();
  cost = block_sums(cost).total;
  const int full_shares = u32(min(cost, 1ull << 30)) / rule.least_share;
  const int budget = min(rule.split_budget, max(rule.wave, full_shares));
  const auto with_splits = [&](int b) {
    Sequence chosen = sequence(b);
    chosen.choose_splits(max(cost, 1ull), budget);
    return chosen;
  };

  u64 split_items = 0;
  for (int b = threadIdx.x; b < sequences; b += kThreads) split_items += u32(with_splits(b).items());
  split_items = block_sums(split_items).total;
  const auto visit_all = [&](auto visit) {
    u64 next = split_items << 32;
    for (int b = 0; b < sequences; b += kThreads) next = visit_items(with_splits(b + threadIdx.x), next, visit);
    return u32(next >> 32);
  };

  // A counting sort. The order within a class varies from run to run, but no result depends on it.
  __shared__ u32 class_places[kThreads];
  const auto is_sorted = [&](const WorkItem& item) { return rule.sorts && item.splits == 1; };
  const auto take_place = [&](const WorkItem& item) { return atomicAdd(&class_places[length_class(p, item)], 1); };
  if (rule.sorts) {
    class_places[threadIdx.x] = 0;
    visit_all([&](const WorkItem& item, u32) {
      if (is_sorted(item)) take_place(item);
    });
    __syncthreads();
    class_places[threadIdx.x] = split_items + block_sums(class_places[threadIdx.x]).before;
  }
  WorkItem* items = p.items[blockIdx.x];
  const u32 count =
      visit_all([&](const WorkItem& item, u32 place) { items[is_sorted(item) ? take_place(item) : place] = item; });
  for (u32 i = count + threadIdx.x; i < rule.first_wave; i += kThreads) items[i] = {};
  if (threadIdx.x == 0) counters.work = count * p.step.kv_heads, counters.taken = 0;
}
