// MergeAttention. A thread takes a vector of one row.
#include "elements.cuh"
#include "vector.cuh"

using Activation = ACTIVATION;

struct Params {
  const Activation* output_a;
  const float* lse_a;
  const Activation* output_b;
  const float* lse_b;
  Activation* output;
  float* lse;
  u64 rows;
  u32 value_size;
};

template <int kCount>
INLINE void merge(const Params& p) {
  using Elements = Vector<Activation, kCount>;
  const u32 row_vectors = p.value_size / kCount;
  const u64 threads = u64{gridDim.x} * blockDim.x;
  for (u64 i = u64{blockIdx.x} * blockDim.x + threadIdx.x; i < p.rows * row_vectors; i += threads) {
    const u64 row = i / row_vectors;
    const Elements a = Elements::load(p.output_a + i * kCount), b = Elements::load(p.output_b + i * kCount);
    const float lse_a = p.lse_a[row], lse_b = p.lse_b[row];
    const float max_lse = fmaxf(lse_a, lse_b);
    // An empty side is left out, not weighted by 0: its output may hold NaN.
    const bool has_a = lse_a != minus_infinity(), has_b = lse_b != minus_infinity();
    const float weight_a = has_a ? expf(lse_a - max_lse) : 0, weight_b = has_b ? expf(lse_b - max_lse) : 0;
    const float sum = weight_a + weight_b;
    const float share_a = weight_a / sum, share_b = weight_b / sum;
    Elements merged;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      merged[j] =
          from_float<Activation>((has_a ? share_a * to_float(a[j]) : 0) + (has_b ? share_b * to_float(b[j]) : 0));
    }
    merged.store(p.output + i * kCount);
    if (i == row * row_vectors) p.lse[row] = max_lse + logf(sum);
  }
}

extern "C" __global__ void __launch_bounds__(256) merge_attention(const __grid_constant__ Params p) {
  follow_previous_launch();
  if (vector_aligned(p.output_a, p.output_b, p.output, p.value_size * sizeof(Activation))) {
    merge<16 / sizeof(Activation)>(p);
  } else {
    merge<1>(p);
  }
}
