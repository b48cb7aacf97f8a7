// ReshapeAndCache. A block writes one token's key (y = 0) or value (y = 1).
#include "attributes.cuh"
#include "elements.cuh"

using Activation = ACTIVATION;
using Cache = CACHE;

struct Params {
  const Activation* sources[2];
  Cache* caches[2];
  const int* slot_mapping;
  Placement placements[2];
  i64 slots;
  int sizes[2];
  int kv_heads;
  HeadValues head_values;
};

template <int kCount>
INLINE void write_token(const Params& p, int side, int token, Cache* to) {
  const u32 head_vectors = p.sizes[side] / kCount;
  for (u32 i = threadIdx.x; i < p.kv_heads * head_vectors; i += blockDim.x) {
    const u32 head = i / head_vectors, first = i % head_vectors * kCount;
    const auto real = Vector<Activation, kCount>::load(p.placements[side].row(p.sources[side], token, head) + first);
    const float scale = p.head_values.at(side ? p.head_values.v_scales : p.head_values.k_scales, head);
    Vector<Cache, kCount> stored;
#pragma unroll
    for (int j = 0; j < kCount; ++j) stored[j] = stored_value<Cache>(real[j], scale);
    stored.store(to + i * kCount);
  }
}

extern "C" __global__ void __launch_bounds__(256) reshape_and_cache(const __grid_constant__ Params p) {
  follow_previous_launch();
  const int token = blockIdx.x, side = blockIdx.y;
  const int slot = p.slot_mapping[token];
  if (slot < 0 || slot >= p.slots) return;

  Cache* to = p.caches[side] + i64{slot} * p.kv_heads * p.sizes[side];
  if (p.placements[side].rows_are_aligned(p.sources[side]) && vector_aligned(to, p.sizes[side] * sizeof(Cache))) {
    write_token<16 / sizeof(Cache)>(p, side, token, to);
  } else {
    write_token<1>(p, side, token, to);
  }
}
