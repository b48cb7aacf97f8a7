// Attention on tensor cores. A KV head's query group and its tokens form the rows of the tile, so each key and value
// is read once for all of them.
#include "attention/softmax.cuh"
#include "attention/tensor_loads.cuh"

constexpr int kRowBlocks = kWarpRows / 16, kKeyBlocks = kWarpKeys / 16;
using Scores = Sums[kRowBlocks][kKeyBlocks];
using Weights = u32[kRowBlocks][kKeyBlocks][4];

// Which of a warp's keys its rows see. Lane r works it out for row r.
struct Mask {
  static constexpr int kWords = ceil_div(kWarpKeys, 32);
  u32 words[kWords];

  // Returns whether any row sees any key.
  INLINE bool find(const Params& p, const Tile& tile, int first_row, int first_key) {
    u32 any = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words[i] = tile.visible(p.step, p.tree_mask, first_row + lane_index() % kWarpRows, first_key + 32 * i);
      any |= words[i] & range_bits({0, kWarpKeys}, 32 * i);
    }
    return __any_sync(kAllLanes, any);
  }

  INLINE void apply(Scores& scores) const {
    for_each_row<kRowBlocks>([&](int block, int lower) {
      u32 visible[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) visible[i] = __shfl_sync(kAllLanes, words[i], fragment_row(block, lower));
      mask_row(scores[block], lower, visible);
    });
  }
};

// One warp's rows, and its share of the keys and columns of every stage.
struct WarpAttention {
  OnlineSoftmax<kRowBlocks, kWarpValueBlocks> softmax;

  static INLINE int first_block() { return warp_index() % kColumnWarps; }
  static INLINE int team() { return warp_index() / kColumnWarps; }  // the warps that differ only in their columns
  static INLINE int first_row() { return team() % kRowWarps * kWarpRows; }
  static INLINE int key_warp() { return kKeyWarps == 1 ? 0 : team() / kRowWarps; }

  // Whether there is a block this far after the warp's first. Only the last iteration checks at run time.
  static INLINE bool has_block(int block, int blocks) {
    return block + kColumnWarps <= blocks || block + first_block() < blocks;
  }

  INLINE void attend(const Params& p, const Tile& tile, Shared& shared, const Stage& stage, int tile_key) {
    if (first_row() >= tile.rows) return;
    const int first_key = tile_key + key_warp() * kWarpKeys;
    const bool masked = needs_mask(tile, first_key, kWarpKeys);
    Mask mask{};
    if (masked && !mask.find(p, tile, first_row(), first_key)) return;

    Scores scores = {};
    if constexpr (kPacked) {
      multiply_keys<Rotary>(scores, shared, stage);
      if constexpr (kQuantised<Cache>) scale<Rotary>(scores, p.rotary_scale, shared);
    }
    multiply_keys<Main>(scores, shared, stage);
    if constexpr (kColumnWarps > 1) add_up_team(scores, shared.in.partial_scores);
    scale<Main>(scores, p.score_scale(tile.kv_head), shared);
    cap(scores, p);
    if (masked) mask.apply(scores);
    Weights weights;
    softmax.update<Widened<Stored>>(scores, weights);
    multiply_values(weights, shared_address(stage.bytes + kValueOffset));
  }

  template <class Part>
  static INLINE void multiply_keys(Scores& scores, const Shared& shared, const Stage& stage) {
    const u32 query_tile = shared_address(shared.in.queries + Part::kQueryOffset);
    const u32 key_tile = shared_address(stage.bytes + Part::kKeyOffset);
    const auto queries = Part::Queries::of_queries(first_row(), first_block());
    const auto keys = Part::Keys::of_keys(key_warp() * kWarpKeys, first_block());
#pragma unroll
    for (int depth = 0; depth < Part::Keys::kBlocks; depth += kColumnWarps) {
      if (!has_block(depth, Part::Keys::kBlocks)) continue;
      u32 q[kRowBlocks][4], k[4];
#pragma unroll
      for (int row = 0; row < kRowBlocks; ++row) queries.load_queries(q[row], query_tile, row, depth);
#pragma unroll
      for (int key = 0; key < kKeyBlocks; ++key) {
        keys.load_keys(k, key_tile, key, depth);
#pragma unroll
        for (int row = 0; row < kRowBlocks; ++row) multiply_add<typename Part::Operand>(scores[row][key], q[row], k);
      }
    }
  }

  // Sums the partial scores of a team's warps. Each warp adds in the same order, so that all get identical weights.
  static INLINE void add_up_team(Scores& scores, float4* partial_scores) {
    constexpr int kQuads = kRowBlocks * kKeyBlocks * 2;
    const auto quad = [&](int i) { return scores[i / 2 / kKeyBlocks][i / 2 % kKeyBlocks][i % 2]; };
    float4* slots = partial_scores + team() * kColumnWarps * kQuads * 32 + lane_index();
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      slots[(first_block() * kQuads + i) * 32] = {quad(i)[0], quad(i)[1], quad(i)[2], quad(i)[3]};
    }
    // A barrier chosen at run time reserves all 16, and sm_120 has too few for two such blocks.
    kWarps == kColumnWarps ? __syncthreads() : sync_warps<kColumnWarps>(1 + team());
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      float4 sum = slots[i * 32];
#pragma unroll
      for (int warp = 1; warp < kColumnWarps; ++warp) {
        const float4 term = slots[(warp * kQuads + i) * 32];
        sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
      }
      quad(i)[0] = sum.x;
      quad(i)[1] = sum.y;
      quad(i)[2] = sum.z;
      quad(i)[3] = sum.w;
    }
  }

  template <class Part>
  static INLINE void scale(Scores& scores, float scale, const Shared& shared) {
    for_each_row<kRowBlocks>([&](int block, int lower) {
      float factor = scale;
      if constexpr (Part::kRescalesQuery) factor *= shared.in.query_scales[first_row() + fragment_row(block, lower)];
      scale_row(scores[block], lower, factor);
    });
  }

  INLINE void multiply_values(const Weights& weights, u32 value_tile) {
    const Values values = Values::of_values(key_warp() * kWarpKeys, first_block());
#pragma unroll
    for (int key = 0; key < kKeyBlocks; ++key) {
#pragma unroll
      for (int column = 0; column < kWarpValueBlocks; ++column) {
        if (!has_block(column * kColumnWarps, kValueBlocks)) continue;
        u32 v[4];
        values.load_values(v, value_tile, key, column * kColumnWarps);
#pragma unroll
        for (int row = 0; row < kRowBlocks; ++row) {
          multiply_add<Widened<Stored>>(softmax.outputs[row][column], weights[row][key], v);
        }
      }
    }
  }
};

// The multi-stage cp.async pipeline. Pages are looked up a stage before they are copied, so that no copy waits for the
// block table.
struct Pipeline {
  PagedKey next;
  int stage = 0;

  static INLINE PagedKey find(const Params& p, const Tile& tile, int tile_key) {
    return Pages(p.block_table, p.step, tile).find(p.step, tile, tile_key + own_copied_key());
  }

  // Starts the queries' copy, and that of all stages but one.
  INLINE Pipeline(const Params& p, const Tile& tile, Shared& shared) {
    PagedKey found[kStages];
#pragma unroll
    for (int i = 0; i < kStages; ++i) found[i] = find(p, tile, tile.keys.begin + i * kTileKeys);
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) {
      const int tile_key = tile.keys.begin + i * kTileKeys;
      if (tile_key < tile.keys.end) copy_stage(p, tile, tile_key, found[i], shared.in.stages[i]);
      if (i == 0) load_queries(p, tile, shared);
      cp_async_commit();
    }
    next = found[kStages - 1];
  }

  // Returns the stage that starts at `tile_key`, and refills the one before it.
  INLINE const Stage& advance(const Params& p, const Tile& tile, Shared& shared, int tile_key) {
    cp_async_wait<kStages - 2>();
    // Where no two warps share a key, each runs at its own pace.
    kWarps == kKeyWarps ? __syncwarp() : __syncthreads();
    const int ready = stage;
    const int ahead = tile_key + (kStages - 1) * kTileKeys;
    if (ahead < tile.keys.end) copy_stage(p, tile, ahead, next, shared.in.stages[ready ? ready - 1 : kStages - 1]);
    cp_async_commit();
    next = find(p, tile, ahead + kTileKeys);
    stage = ready + 1 < kStages ? ready + 1 : 0;
    return shared.in.stages[ready];
  }
};

INLINE void attend(const Params& p, const Tile& assigned, Shared& shared) {
  if (threadIdx.x == 0) shared.tile = assigned;
  Pipeline pipeline(p, assigned, shared);
  const bool found_bad_index = Pages(p.block_table, p.step, assigned).has_bad_index(p.step, assigned);
  cp_async_wait<kStages - 2>();
  WarpAttention warp{OnlineSoftmax<kRowBlocks, kWarpValueBlocks>(initial_sum(found_bad_index))};

  const Tile& tile = shared.tile;
  for (int tile_key = tile.keys.begin; tile_key < tile.keys.end; tile_key += kTileKeys) {
    warp.attend(p, tile, shared, pipeline.advance(p, tile, shared, tile_key), tile_key);
  }

  const Partials own{shared.out.sums, shared.out.outputs, kKeyWarps, kTileRows, kOutputPitch};
  __syncthreads();
  if (warp.first_row() < tile.rows) {
    warp.softmax.store<Values, kColumnWarps>(own, warp.key_warp() * kTileRows + warp.first_row(), warp.first_block());
  }
  __syncthreads();
  finish<4>(p, tile, own, kValueSize);
}

extern "C" __global__ void __launch_bounds__(kThreads, kWarps > 4 ? 1 : 2)
    tensor_attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) Shared shared[];
  follow_previous_launch();
  u32 work = blockIdx.x;
  do {
    const Tile tile = p.tile(work, kTileRows, kTileKeys);
    if (tile.kind == Kind::kUnused) return;
    attend(p, tile, *shared);
  } while ((work = fetch_work(p.counters, shared->fetched_work)));
}
