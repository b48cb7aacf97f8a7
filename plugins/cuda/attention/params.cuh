// The arguments of both XQAAttention kernels.
#pragma once

#include "attention/work.cuh"
#include "attributes.cuh"
#include "elements.cuh"

using Activation = ACTIVATION;
using Cache = CACHE;

// Scores are in units of log 2 throughout: the host folds log2(e) into `scale`, `softcap` and the sinks.
struct Params {
  const Activation* query;
  const Cache* key_cache;
  const Cache* value_cache;
  const int* block_table;
  const u32* tree_mask;
  const WorkItem* items;
  Counters* counters;
  float2* split_sums;
  float* split_outputs;
  Activation* output;
  float* lse;
  Placement query_placement;
  Step step;
  int key_size, value_size;
  float scale, softcap, inverse_softcap;
  int has_sinks;
  HeadValues head_values;

  INLINE float score_scale(int kv_head) const { return scale * head_values.at(head_values.k_scales, kv_head); }
  INLINE float capped(float score) const { return softcap * tanhf(score * inverse_softcap); }
};
