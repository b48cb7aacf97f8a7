// GatedLinearAttention, a token at a time: for decode and drafts, and for sizes that linear_prefill.cu does not take.
// It also fills the rows that belong to no sequence.
#include "recurrent/linear_params.cuh"

// A lane has kCount neighbouring columns of every kRowLanes-th row.
constexpr int kCount = VECTOR_SIZE, kRowLanes = ROW_LANES, kColumnLanes = 32 / kRowLanes;
constexpr int kRows = (kKeySize + kRowLanes - 1) / kRowLanes;

using Floats = Vector<float, kCount>;

INLINE int own_row(int i) { return i * kRowLanes + threadIdx.x % 32 / kColumnLanes; }
INLINE bool has_row(int i) { return (i + 1) * kRowLanes <= kKeySize || own_row(i) < kKeySize; }

INLINE float sum_over_rows(float value) {
#pragma unroll
  for (int distance = kColumnLanes; distance < 32; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// A lane's rows of a query or a key.
struct Operand {
  float rows[kRows];
  float inverse_norm;

  INLINE Operand(const Params& p, const Activation* from) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      rows[i] = has_row(i) ? to_float(from[own_row(i)]) : 0;
      squares += rows[i] * rows[i];
    }
    inverse_norm = p.inverse_norm(sum_over_rows(squares));
  }
};

struct State {
  Floats rows[kRows];

  // Returns the state's transpose times the normalised operand.
  INLINE Floats times(const Operand& operand) const {
    Floats sums{};
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) sums[j] += rows[i][j] * operand.rows[i];
      sums[j] = sum_over_rows(sums[j]) * operand.inverse_norm;
    }
    return sums;
  }

  INLINE void update(const Operand& key, const Floats& value, float decay, float beta) {
    const Floats recalled = kDeltaRule ? times(key) : Floats{};
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const float written = beta * (value[j] - decay * recalled[j]) * key.inverse_norm;
#pragma unroll
      for (int i = 0; i < kRows; ++i) rows[i][j] = decay * rows[i][j] + key.rows[i] * written;
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * kWarps) linear_decode(const __grid_constant__ Params p) {
  follow_previous_launch();
  const Sequence sequence(p.indices, p.step, blockIdx.x);
  const Head head(p);
  const int first_column = (head.column_group * kWarps + warp_index()) * kColumnLanes * kCount;
  const int column = first_column + lane_index() % kColumnLanes * kCount;
  const bool has_column = column < p.value_size;
  if (first_column >= p.value_size || !sequence.length()) return;

  if (sequence.is_filler) {
    for (int token = sequence.begin + own_row(0); has_column && token < sequence.end; token += kRowLanes) {
      store_floats(repeated<kCount>(sequence.initial_value), p.output + head.value(p, token) + column);
    }
    return;
  }
  if (sequence.length() > p.max_short) return;

  const auto state_row = [&](int slot, int i) { return head.state(p, slot) + own_row(i) * p.value_size + column; };
  State state;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const bool is_read = sequence.initial_slot >= 0 && has_column && has_row(i);
    state.rows[i] =
        is_read ? Floats::load(state_row(sequence.initial_slot, i)) : repeated<kCount>(sequence.initial_value);
  }

  for (int token = sequence.begin; token < sequence.end; ++token) {
    const int slot = written_slot(p.indices, p.step, token);
    const float decay = expf(p.log_decay[head.gate(p, token)]);
    const float beta = kDeltaRule ? p.beta[head.gate(p, token)] : 1;
    const Floats value = has_column ? load_floats<kCount>(p.value + head.value(p, token) + column) : Floats{};
    const Operand key(p, p.key + head.key(p, token));
    const Operand query(p, p.query + head.key(p, token));
    state.update(key, value, decay, beta);

    Floats output = state.times(query);
#pragma unroll
    for (int j = 0; j < kCount; ++j) output[j] *= p.scale;
    if (has_column && own_row(0) == 0) store_floats(output, p.output + head.value(p, token) + column);
    if (slot < 0 || !has_column) continue;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (has_row(i)) store_state(state.rows[i], state_row(slot, i));
    }
  }
}
