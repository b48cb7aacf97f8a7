// Adds up the partial results of weight_matmul.cu's splits, in a fixed order. A thread takes one element.
#include "elements.cuh"

using Activation = ACTIVATION;

struct Params {
  const float* partials;
  Activation* output;
  u32 size;
  u32 splits;
};

extern "C" __global__ void __launch_bounds__(256) sum_splits(const __grid_constant__ Params p) {
  follow_previous_launch();
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= p.size) return;
  float sum = 0;
  for (u32 split = 0; split < p.splits; ++split) sum += p.partials[split * p.size + i];
  p.output[i] = from_float<Activation>(sum);
}
