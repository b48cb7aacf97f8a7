// Attention in float32 arithmetic, for any types and head sizes. A warp takes a row, 32 keys at a time.
#include "attention/finish.cuh"
#include "attention/pages.cuh"

constexpr int kTileRows = 4, kTileKeys = 32;

// Lane i gets the sum of all the lanes' terms[i].
template <int kHalf = 16>
INLINE float sum_across_lanes(float (&terms)[32]) {
  const bool upper = lane_index() & kHalf;
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    const float low = terms[i], high = terms[i + kHalf];
    terms[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kHalf);
  }
  if constexpr (kHalf > 1) return sum_across_lanes<kHalf / 2>(terms);
  return terms[0];
}

// The rows whose indices some of the lanes hold. All 32 would not fit in registers.
constexpr int kRowsAtOnce = 16;

template <class T>
struct Rows {
  const T* at[kRowsAtOnce];

  INLINE Rows(const T* rows, u32 pitch, u32 own_index, int first_lane) {
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) at[i] = rows + u64{__shfl_sync(kAllLanes, own_index, first_lane + i)} * pitch;
  }
};

// Each lane gets the dot product of the query with the row whose index it holds.
template <class T>
INLINE float dot_products(const Activation* query, int size, const T* keys, u32 pitch, u32 own_index) {
  float terms[32] = {};
#pragma unroll
  for (int first = 0; first < 32; first += kRowsAtOnce) {
    const Rows<T> rows(keys, pitch, own_index, first);
#pragma unroll 1
    for (int column = lane_index(); column < size; column += 32) {
      const float q = to_float(query[column]);
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) terms[first + i] += q * to_float(rows.at[i][column]);
    }
  }
  return sum_across_lanes(terms);
}

// Returns the row's maximum and sum. A lane owns every 32nd column of `output`, so loads from the cache coalesce.
INLINE float2 attend(const Params& p, const Tile& tile, const Pages& pages, int row, float sum, float* output) {
  const Step& step = p.step;
  const int lane = lane_index();
  const Activation* query = p.query_placement.row(p.query, tile.token(step, row), tile.head(step, row));
  const Stored* keys = p.keys + i64{tile.kv_head} * p.key_size;
  const Stored* values = p.values + i64{tile.kv_head} * p.value_size;
  const u32 key_pitch = step.kv_heads * p.key_size;
  const u32 value_pitch = kLatent ? key_pitch : step.kv_heads * p.value_size;
  float row_max = kLowestScore;
  for (int column = lane; column < p.value_size; column += 32) output[column] = 0;

  for (int first_key = tile.keys.begin; first_key < tile.keys.end; first_key += kTileKeys) {
    const int own_slot = pages.find(step, tile, first_key + lane).slot(step);
    const u32 seen = tile.visible(step, p.tree_mask, row, first_key) & __ballot_sync(kAllLanes, own_slot >= 0);
    if (!seen) continue;
    // A masked key reads a visible one's row with weight 0, which keeps branches out of the loops.
    const int read_lane = seen >> lane & 1 ? lane : __ffs(seen) - 1;
    const int slot = __shfl_sync(kAllLanes, own_slot, read_lane);
    const u32 index = kPacked ? tile.first_packed_key + first_key + read_lane : slot;

    float score = dot_products(query, p.key_size, keys, key_pitch, index);
    if constexpr (kPacked) {
      score += p.rotary_scale * dot_products(query + p.key_size, p.rotary_size, p.rotary_keys, p.rotary_pitch, slot);
    }
    score = __fmul_rn(score, p.score_scale(tile.kv_head));
    if (p.softcap) score = p.capped(score);
    if (!(seen >> lane & 1)) score = minus_infinity();

    float new_max = fmaxf(row_max, score);
#pragma unroll
    for (int half = 16; half; half /= 2) new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, half));
    const float correction = fast_exp2(row_max - new_max);
    const float weight = fast_exp2(score - new_max);
    row_max = new_max;
    sum = sum * correction + weight;

#pragma unroll 1
    for (int first = 0; first < 32; first += kRowsAtOnce) {
      const Rows<Stored> rows(values, value_pitch, index, first);
      float weights[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) weights[i] = __shfl_sync(kAllLanes, weight, first + i);
#pragma unroll 1
      for (int column = lane; column < p.value_size; column += 32) {
        float added = 0;
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) added += weights[i] * to_float(rows.at[i][column]);
        output[column] = output[column] * (first ? 1 : correction) + added;
      }
    }
  }
#pragma unroll
  for (int half = 16; half; half /= 2) sum += __shfl_xor_sync(kAllLanes, sum, half);
  return {row_max, sum};
}

extern "C" __global__ void __launch_bounds__(32 * kTileRows, 3) plain_attention(const __grid_constant__ Params p) {
  extern __shared__ float outputs[];
  __shared__ float2 sums[kTileRows];
  __shared__ u32 fetched_work;
  follow_previous_launch();
  u32 work = blockIdx.x;
  do {
    const Tile tile = p.tile(work, kTileRows, kTileKeys);
    if (tile.kind == Kind::kUnused) return;
    const Pages pages(p.block_table, p.step, tile);
    const float sum = initial_sum(pages.has_bad_index(p.step, tile));
    if (const int row = warp_index(); row < tile.rows) {
      const float2 max_and_sum = attend(p, tile, pages, row, sum, outputs + row * p.value_size);
      if (lane_index() == 0) sums[row] = max_and_sum;
    }
    __syncthreads();
    finish<1>(p, tile, {sums, outputs, 1, kTileRows, p.value_size}, p.value_size);
  } while ((work = fetch_work(p.counters, fetched_work)));
}
