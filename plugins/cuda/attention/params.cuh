// The arguments of the attention kernels, which serve three ops.
#pragma once

#include "attention/tile.cuh"
#include "attributes.cuh"
#include "elements.cuh"

enum class Op { XQAAttention, MLAPrefill, MLADecode };
// MLAPrefill: keys and values are packed like the queries, and only the keys' rotary part is in the cache.
constexpr bool kPacked = Op::OP == Op::MLAPrefill;
// MLADecode: a value is the start of its key.
constexpr bool kLatent = Op::OP == Op::MLADecode;

using Activation = ACTIVATION;
using Cache = CACHE;
using Stored = If<kPacked, Activation, Cache>;
using Output = If<kQuantised<Activation>, bfloat16, Activation>;

// The layout matches plans/attention.py and plans/attention_constants.py, and is part of the plan ABI. Scores are in
// base 2 throughout: the host folds log2(e) into `scale`, `softcap` and the sinks.
struct Params {
  const Activation* query;
  const Stored* keys;
  const Stored* values;
  const Cache* rotary_keys;
  const int* block_table;
  const int* cu_seqlens_k;
  const int* cache_offsets;
  const u32* tree_mask;
  const WorkItem* items;
  Counters* counters;
  float2* split_sums;
  float* split_outputs;
  Output* output;
  float* lse;
  Placement query_placement;
  Step step;
  int key_size, value_size;  // without the rotary part
  int rotary_size, rotary_pitch;
  int tile_rows;
  int merges_later;  // whether the splits are left to merge_splits.cu
  int heads_together;
  int max_length;  // that the block table holds
  float scale, softcap, inverse_softcap;
  float rotary_scale;  // as a multiple of the keys'
  int has_sinks;
  HeadValues head_values;

  INLINE Tile tile(u32 work, int rows, int keys) const {
    if (kPacked) work = in_head_groups(work, counters->work, step.kv_heads, heads_together);
    Tile tile(items, work, step, rows, keys);
    if (kPacked && tile.kind == Kind::kSequence) {
      tile.first_packed_key = cu_seqlens_k[tile.sequence];
      tile.cache_offset = cache_offsets ? cache_offsets[tile.sequence] : 0;
    }
    // A schedule that layers share is made without their block table.
    if (tile.cache_offset + tile.length > max_length) {
      tile.kind = Kind::kBadIndex;
      tile.keys = {};
    }
    return tile;
  }

  INLINE float score_scale(int kv_head) const { return scale * head_values.at(head_values.k_scales, kv_head); }
  INLINE float capped(float score) const { return softcap * tanhf(score * inverse_softcap); }
};
