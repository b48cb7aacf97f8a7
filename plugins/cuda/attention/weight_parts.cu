// Scales the two parts of HybridLatentLayer, in place, by their shares of the softmax. They cannot be added here, since
// one of them has yet to be up-projected. A warp takes a row of both.
#include "elements.cuh"
#include "vector.cuh"

using Activation = ACTIVATION;

struct Params {
  Activation* outputs[2];
  const float* lses[2];
  i64 rows;
  int sizes[2];
};

template <int kCount>
INLINE void scale_row(Activation* row, int size, float share) {
  for (int column = lane_index() * kCount; column < size; column += 32 * kCount) {
    auto values = Vector<Activation, kCount>::load(row + column);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = from_float<Activation>(share * to_float(values[i]));
    values.store(row + column);
  }
}

extern "C" __global__ void __launch_bounds__(256) weight_parts(const __grid_constant__ Params p) {
  follow_previous_launch();
  const i64 row = i64{blockIdx.x} * (blockDim.x / 32) + warp_index();
  if (row >= p.rows) return;
  const float lses[] = {p.lses[0][row], p.lses[1][row]};
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const float share = lses[part] == minus_infinity() ? 0 : 1 / (1 + expf(lses[1 - part] - lses[part]));
    Activation* values = p.outputs[part] + row * p.sizes[part];
    p.sizes[part] % 8 ? scale_row<1>(values, p.sizes[part], share) : scale_row<8>(values, p.sizes[part], share);
  }
}
