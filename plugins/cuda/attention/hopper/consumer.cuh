// The steps of a consumer warpgroup. The two Hopper kernels take them in different orders.
#pragma once

#include "attention/hopper/shape.cuh"
#include "attention/softmax.cuh"

// Tells the compiler that all lanes agree, so that what follows from it can stay in uniform registers.
INLINE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <class Visit>
INLINE void for_each_key_block(Visit visit) {
#pragma unroll
  for (int i = 0; i < kKeyBlocks; ++i) visit(i);
}

struct Consumer {
  using Softmax = OnlineSoftmax<1, kGroupColumns / 16>;

  const Params& p;
  Stages& stages;
  const Tile& tile;
  const int group, key_tiles;
  const float scale;
  Softmax softmax;
  Softmax::Corrections corrections;
  Sums scores[1][kKeyBlocks];
  u32 weights[kKeyBlocks][4];

  INLINE Consumer(const Params& p, Stages& stages, const Assignment& assignment, int group)
      : p(p),
        stages(stages),
        tile(assignment.tile),
        group(group),
        key_tiles(uniform(ceil_div<u32>(tile.keys.end - tile.keys.begin, kTileKeys))),
        scale(p.score_scale(tile.kv_head)),
        softmax(assignment.has_bad_index ? not_a_number() : 0) {}

  INLINE int first_group_row() const { return kLatent ? 0 : group * kGroupRows; }
  INLINE int first_row() const { return first_group_row() + warp_index() % kGroupWarps * 16; }
  INLINE int first_column() const { return kLatent ? group * kGroupColumns : 0; }

  // Waits until a turn's copy has arrived, and returns its stage.
  static INLINE u32 wait_for_copy(Ring<kStages>& ring, u32 turn) {
    const u32 stage = uniform(turn % kStages);
    ring.wait_full(turn);
    fence_proxy();
    return stage;
  }

  INLINE void start_scores(u32 stage) {
    const Matrix queries = Queries::matrix(stages.queries).plus(Queries::row_block(first_group_row() / 16));
    const Matrix keys = Keys::matrix(stages.keys(stage));
    wgmma_fence(scores);
    multiply_rows<Activation, false>(scores[0], queries, keys);
    add_scores<1, Queries::kBlocks>(queries, keys);
    add_scores<0, RotaryQueries::kBlocks>(queries.plus(Queries::kBytes), keys.plus(Keys::kBytes));
    wgmma_commit();
  }

  // This and `exponentiate` leave the weights and the outputs alone, since a wgmma may still be using them.
  INLINE void update_maxima(int key_tile) {
    for_each_row<1>([&](int, int lower) { scale_row(scores[0], lower, scale); });
    cap(scores, p);
    const int first_key = tile.keys.begin + key_tile * kTileKeys;
    if (needs_mask(tile, first_key, kTileKeys)) mask(first_key);
    for_each_row<1>(
        [&](int, int lower) { corrections[0][lower] = softmax.update_max<Activation>(scores[0], 0, lower); });
  }

  INLINE void exponentiate(int key_block) {
    for_each_row<1>([&](int, int lower) { softmax.exponentiate(scores[0][key_block], 0, lower); });
  }

  INLINE void pack_weights(int key_block) {
    for_each_row<1>([&](int, int lower) { pack_row<Activation>(weights[key_block], scores[0][key_block], lower); });
  }

  INLINE void start_output(u32 stage, int key_block) {
    const Matrix values = Values::matrix(stages.values(stage)).plus(first_column() / 64 * Values::kPanelBytes);
    multiply_add<Activation>(softmax.outputs[0], weights[key_block], values.plus(Values::row_block(key_block)));
  }

  INLINE void start_outputs(u32 stage) {
    wgmma_fence(softmax.outputs, weights);
    for_each_key_block([&](int i) { start_output(stage, i); });
    wgmma_commit();
  }

  INLINE void wait_for_outputs() { wgmma_wait<0>(softmax.outputs, weights); }

  // Writes the results straight from registers, which leaves shared memory free for the next item's copies.
  INLINE void finish() {
    const Partials splits = split_results(p, tile, kTileRows, kValueSize);
    const u32 lane = lane_index();
    const u32 own_column = first_column() + lane % 2 * 8 + lane / 2 % 2 * 4;
    for_each_row<1>([&](int, int lower) {
      // Neighbours trade a pair, so that each has four columns in a row, and four lanes write whole sectors.
      Vector<float, 4> quads[kGroupColumns / 16];
#pragma unroll
      for (int i = 0; i < kGroupColumns / 8; ++i) {
        const Sums& block = softmax.outputs[0][i / 2];
        const float left = block[0][2 * lower + i % 2], right = block[1][2 * lower + i % 2];
        const float traded = __shfl_xor_sync(kAllLanes, lane % 2 ? left : right, 1);
        quads[i / 2][i % 2] = lane % 2 ? traded : left;
        quads[i / 2][2 + i % 2] = lane % 2 ? right : traded;
      }
      const auto for_each_quad = [&](auto write) {
#pragma unroll
        for (int i = 0; i < kGroupColumns / 16; ++i) {
          if (kValueColumns == kValueSize || own_column + 16 * i < kValueSize) write(own_column + 16 * i, quads[i]);
        }
      };
      const float row_max = softmax.row_maxima[0][lower];
      const float sum = softmax.row_sum(0, lower);
      const int row = first_row() + fragment_row(0, lower);
      if (row >= tile.rows) return;
      if (tile.splits == 1) {
        const OutputRow output(p, tile, row, row_max, sum, own_column == 0);
        for_each_quad([&](int column, const auto& quad) { output.write(column, quad); });
      } else {
        for_each_quad(
            [&](int column, const auto& quad) { splits.store<4>(tile.split, row, column, {row_max, sum, quad}); });
      }
    });
    merge_splits_in_groups<4, Consumers>(p, tile, splits);
  }

 private:
  // Four lanes share two rows. Each works out one word of the mask for both, in a loop, since the code is long.
  INLINE void mask(int first_key) {
    u32 words[2] = {};
#pragma unroll 1
    for (int lower = 0; lower < 2; ++lower) {
      const int row = first_row() + fragment_row(0, lower);
      words[0] = words[1];  // a shift, since indexing by `lower` would put the array in local memory
      words[1] = tile.visible(p.step, p.tree_mask, row, first_key + lane_index() % 4 * 32);
    }
    for_each_row<1>([&](int, int lower) {
      u32 visible[kTileKeys / 32];
#pragma unroll
      for (int i = 0; i < kTileKeys / 32; ++i) visible[i] = __shfl_sync(kAllLanes, words[lower], i, 4);
      mask_row(scores[0], lower, visible);
    });
  }

  template <int kFirst, int kEnd>
  INLINE void add_scores(Matrix queries, Matrix keys) {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      multiply_rows<Activation, true>(scores[0], queries.plus(Queries::column_block(i)),
                                      keys.plus(Keys::column_block(i)));
    }
  }
};
