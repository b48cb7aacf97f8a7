// CausalConv1d. A thread slides a window of registers over a run of one sequence's tokens, for kCount channels.
//
// The grid is (sequences x splits, groups of channels). Only a sequence's first split reads its initial state. So that
// split also makes any write to the same slot, which would otherwise race with the read.
#include "recurrent/floats.cuh"
#include "recurrent/sequence.cuh"

using Activation = ACTIVATION;

constexpr int kTaps = TAPS, kDilation = DILATION, kCount = VECTOR_SIZE;
constexpr int kHistory = (kTaps - 1) * kDilation;
constexpr int kThreads = 128;
constexpr int kMinRun = kHistory > 16 ? kHistory : 16;
constexpr int kLoadedTogether = 4;  // tokens

using Floats = Vector<float, kCount>;

// The layout matches plans/recurrent.py.
struct Params {
  const Activation* input;
  const Activation* weight;
  const Activation* bias;
  float* state;
  Activation* output;
  StateIndices indices;
  StateStep step;
  int channels, splits, silu;
};

INLINE u32 first_channel() { return (blockIdx.y * kThreads + threadIdx.x) * kCount; }
INLINE i64 offset_of_row(const Params& p, i64 row) { return row * p.channels + first_channel(); }

// The inputs before a token, oldest first.
struct Window {
  Floats rows[kHistory];

  static INLINE Window initial(const Params& p, const Sequence& sequence) {
    if (sequence.initial_slot >= 0) return load(p, p.state, i64{sequence.initial_slot} * kHistory);
    Window window;
#pragma unroll
    for (Floats& row : window.rows) row = repeated<kCount>(sequence.initial_value);
    return window;
  }

  static INLINE Window before(const Params& p, int token) { return load(p, p.input, token - kHistory); }

  template <class T>
  static INLINE Window load(const Params& p, const T* tensor, i64 first_row) {
    Window window;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) window.rows[i] = load_floats<kCount>(tensor + offset_of_row(p, first_row + i));
    return window;
  }

  INLINE void push(const Floats& newest) {
#pragma unroll
    for (int i = 0; i + 1 < kHistory; ++i) rows[i] = rows[i + 1];
    rows[kHistory - 1] = newest;
  }

  INLINE void store(const Params& p, int slot) const {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) store_state(rows[i], p.state + offset_of_row(p, i64{slot} * kHistory + i));
  }
};

struct Filter {
  Floats weights[kTaps];  // as they are stored: the taps of the first channel, and then those of the next
  Floats bias;

  INLINE Filter(const Params& p, const Sequence& sequence) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i)
      weights[i] = load_floats<kCount>(p.weight + i64{first_channel()} * kTaps + i * kCount);
    bias = p.bias ? load_floats<kCount>(p.bias + first_channel()) : Floats{};
    // A bad slot spoils all of the sequence, and not only the tokens that see the state.
#pragma unroll
    for (int i = 0; i < kCount; ++i) bias[i] += sequence.initial_value;
  }

  INLINE Floats apply(const Params& p, const Window& window, const Floats& newest) const {
    Floats sums = bias;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int at = i * kTaps + tap;
        sums[i] += weights[at / kCount][at % kCount] * (tap + 1 < kTaps ? window.rows[tap * kDilation][i] : newest[i]);
      }
      if (p.silu) sums[i] = __fdividef(sums[i], 1 + __expf(-sums[i]));
    }
    return sums;
  }
};

INLINE void convolve(const Params& p, const Sequence& sequence, int begin, int end) {
  const bool is_first = begin == sequence.begin;
  const Filter filter(p, sequence);
  Window window = is_first ? Window::initial(p, sequence) : Window::before(p, begin);
  for (int first = begin; first < end; first += kLoadedTogether) {
    Floats inputs[kLoadedTogether];
    int slots[kLoadedTogether];
#pragma unroll
    for (int i = 0; i < kLoadedTogether; ++i) {
      if (first + i >= end) continue;
      inputs[i] = load_floats<kCount>(p.input + offset_of_row(p, first + i));
      slots[i] = written_slot(p.indices, p.step, first + i);
    }
#pragma unroll
    for (int i = 0; i < kLoadedTogether; ++i) {
      if (first + i >= end) continue;
      store_floats(filter.apply(p, window, inputs[i]), p.output + offset_of_row(p, first + i));
      window.push(inputs[i]);
      if (slots[i] >= 0 && (is_first || slots[i] != sequence.initial_slot)) window.store(p, slots[i]);
    }
  }
}

// Returns the token from `first` on that writes the sequence's initial slot, or -1. The whole warp calls it.
INLINE int find_write_in_place(const Params& p, const Sequence& sequence, int first) {
  if (sequence.initial_slot < 0 || first >= sequence.end) return -1;
  int found = -1;
  for (int token = first + lane_index(); token < sequence.end; token += 32) {
    if (p.indices.slot_mapping[token] == sequence.initial_slot) found = token;
  }
#pragma unroll
  for (int half = 16; half; half /= 2) found = max(found, __shfl_xor_sync(kAllLanes, found, half));
  return found;
}

extern "C" __global__ void __launch_bounds__(kThreads) causal_conv(const __grid_constant__ Params p) {
  follow_previous_launch();
  const Sequence sequence(p.indices, p.step, blockIdx.x / p.splits);
  const int split = blockIdx.x % p.splits;
  const int run = max(kMinRun, (sequence.length() + p.splits - 1) / p.splits);
  if (split * run >= sequence.length()) return;
  const int begin = sequence.begin + split * run, end = min(begin + run, sequence.end);
  const int in_place = split || sequence.is_filler ? -1 : find_write_in_place(p, sequence, end);
  if (first_channel() >= p.channels) return;

  if (sequence.is_filler) {
    const Floats filler = repeated<kCount>(sequence.initial_value);
    for (int token = begin; token < end; ++token) store_floats(filler, p.output + offset_of_row(p, token));
    return;
  }
  convolve(p, sequence, begin, end);
  if (in_place >= 0) Window::before(p, in_place + 1).store(p, sequence.initial_slot);
}
