// WeightRows. A block dequantises one row of the table.
#include "matmul/runs.cuh"

using Activation = ACTIVATION;
using Weight = WEIGHT;
using Scale = SCALE;

struct Params {
  const i64* indices;
  const void* weights;
  const Scale* scales;
  const void* zero_points;  // or null
  Activation* output;
  int table_rows;
  int size;
  int block_size;
  int blocks;  // in a row
};

INLINE float dequantised(const Params& p, i64 row, int column) {
  float value = element_value<Weight>(load_element<Weight>(p.weights, row * p.size + column));
  if constexpr (!kScaled<Weight>) return value;
  const i64 block = row * p.blocks + column / p.block_size;
  if (p.zero_points) value -= element_value<Weight>(load_element<Weight>(p.zero_points, block));
  return value * to_float(p.scales[block]);
}

extern "C" __global__ void __launch_bounds__(256) weight_rows(const __grid_constant__ Params p) {
  follow_previous_launch();
  i64 row = p.indices[blockIdx.x];
  if (row < 0) row += p.table_rows;
  const bool exists = 0 <= row && row < p.table_rows;
  Activation* output = p.output + i64{blockIdx.x} * p.size;
  for (int column = threadIdx.x; column < p.size; column += blockDim.x) {
    output[column] = from_float<Activation>(exists ? dequantised(p, row, column) : not_a_number());
  }
}
