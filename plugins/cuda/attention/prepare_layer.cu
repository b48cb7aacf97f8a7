// All that a fused layer does before it attends. It takes Q, K and V from their projections, applies the Q/K norms and
// RoPE, and writes the queries to the workspace and the keys and values to the caches. It also resets the layer's work
// queues, so that a schedule which all layers share costs each of them no launch.
//
// A row is one head of one token, and kRowLanes neighbouring lanes share it. The grid is (tokens, groups of rows).
#include "attention/work.cuh"
#include "attributes.cuh"
#include "elements.cuh"

using Activation = ACTIVATION;
using Cache = CACHE;

constexpr int kThreads = 128, kRowLanes = 8, kMaxQueues = 4;
constexpr int kQuery = 0, kKey = 1, kValue = 2;

struct Side {
  Placement placement;
  int heads, size;
  int rotary_size;  // 0 if the side is not rotated
  float epsilon;
};

// The layout matches plans/prepare_layer.py.
struct Params {
  const Activation* sources[3];
  void* targets[3];
  const float* norm_weights[3];  // null for a side without a norm
  const float* cos;
  const float* sin;
  const int* slot_mapping;  // null for a layer that writes no cache
  Activation* cleared;      // HybridLatentLayer's own_output, in a step that does not compute it
  const Counters* scheduled[kMaxQueues];
  Counters* counters[kMaxQueues];
  Side sides[3];
  i64 slots;
  i64 cleared_size;  // for each token
  int interleaved;
  int queues;
  int semaphores[kMaxQueues];
  HeadValues head_values;
};

INLINE u32 token_thread() { return blockIdx.y * kThreads + threadIdx.x; }
INLINE u32 token_threads() { return gridDim.y * kThreads; }

INLINE void reset_queues(const Params& p) {
  const u64 thread = u64{blockIdx.x} * token_threads() + token_thread();
  for (int queue = 0; queue < p.queues; ++queue) {
    Counters& counters = *p.counters[queue];
    if (thread == queue) counters = *p.scheduled[queue];
    for (u64 i = thread; i < p.semaphores[queue]; i += u64{gridDim.x} * token_threads()) counters.semaphores()[i] = 0;
  }
}

template <int kCount>
INLINE void clear(const Params& p) {
  Activation* to = p.cleared + blockIdx.x * p.cleared_size;
  for (u32 i = token_thread() * kCount; i < p.cleared_size; i += token_threads() * kCount) {
    Vector<Activation, kCount>{}.store(to + i);
  }
}

// Left to itself, the compiler splits one of the two stores of a 16-bit row.
template <class T, int kCount>
INLINE void store(const Vector<T, kCount>& vector, T* to) {
  if constexpr (sizeof vector == 16) {
    uint4 word;
    memcpy(&word, &vector, sizeof word);
    store_global(to, word);
  } else {
    vector.store(to);
  }
}

// One lane's view of its row. It takes every kRowLanes-th vector of kCount columns.
template <int kCount>
struct Row {
  using Floats = Vector<float, kCount>;

  const Activation* source;
  const float* weight;
  float inverse_rms = 1;

  static INLINE int first_column() { return threadIdx.x % kRowLanes * kCount; }

  INLINE Floats load(int column) const {
    const auto stored = Vector<Activation, kCount>::load(source + column);
    Floats values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = to_float(stored[i]);
    return values;
  }

  // The whole warp calls this. A lane that has no row gives a size of 0.
  INLINE void measure(int size, float epsilon) {
    float squares = 0;
    for (int column = first_column(); weight && column < size; column += kRowLanes * kCount) {
      const Floats values = load(column);
#pragma unroll
      for (int i = 0; i < kCount; ++i) squares += values[i] * values[i];
    }
#pragma unroll
    for (int half = kRowLanes / 2; half; half /= 2) squares += __shfl_xor_sync(kAllLanes, squares, half);
    inverse_rms = rsqrtf(__fdividef(squares, size) + epsilon);
  }

  INLINE Floats normed(int column) const {
    Floats values = load(column);
    if (!weight) return values;
    const Floats weights = Floats::load(weight + column);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = values[i] * inverse_rms * weights[i];
    return values;
  }

  // The partner's columns belong to another lane, which loads them too, so they come from L1.
  INLINE Floats rotated(const Params& p, int column, int rotary_size) const {
    Floats values = normed(column);
    if (column >= rotary_size) return values;
    const int half = rotary_size / 2;
    const int neighbour = kCount == 1 ? column ^ 1 : column;
    const Floats partners = normed(p.interleaved ? neighbour : column < half ? column + half : column - half);
    const i64 angle = i64{blockIdx.x} * rotary_size + column;
    const Floats cos = Floats::load(p.cos + angle), sin = Floats::load(p.sin + angle);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float partner = p.interleaved ? partners[(i ^ 1) % kCount] : partners[i];
      const bool is_first = p.interleaved ? (column + i) % 2 == 0 : column < half;
      values[i] = values[i] * cos[i] + (is_first ? -partner : partner) * sin[i];
    }
    return values;
  }
};

template <int kCount>
INLINE void prepare_row(const Params& p) {
  int head = token_thread() / kRowLanes, index = kQuery;
  while (index < kValue && head >= p.sides[index].heads) head -= p.sides[index++].heads;
  const Side& side = p.sides[index];
  const i64 slot = index == kQuery || !p.slot_mapping ? i64{blockIdx.x} : p.slot_mapping[blockIdx.x];
  const bool is_written = head < side.heads && (index == kQuery || (slot >= 0 && slot < p.slots));
  const int size = is_written ? side.size : 0;

  Row<kCount> row{side.placement.row(p.sources[index], blockIdx.x, head), p.norm_weights[index]};
  if (p.norm_weights[kQuery] || p.norm_weights[kKey]) row.measure(size, side.epsilon);
  const i64 start = (slot * side.heads + head) * size;
  for (int column = row.first_column(); column < size; column += kRowLanes * kCount) {
    const auto values = row.rotated(p, column, side.rotary_size);
    // Keys are rounded to the activations' type on the way to the cache, as they are between the stored ops.
    Vector<Activation, kCount> rounded;
#pragma unroll
    for (int i = 0; i < kCount; ++i) rounded[i] = from_float<Activation>(values[i]);
    if (index == kQuery) {
      store(rounded, static_cast<Activation*>(p.targets[kQuery]) + start + column);
      continue;
    }
    const float scale = p.head_values.at(index == kKey ? p.head_values.k_scales : p.head_values.v_scales, head);
    Vector<Cache, kCount> stored;
#pragma unroll
    for (int i = 0; i < kCount; ++i) stored[i] = stored_value<Cache>(rounded[i], scale);
    store(stored, static_cast<Cache*>(p.targets[index]) + start + column);
  }
}

// Whether every row divides into aligned vectors of 8 columns, none of which crosses a half of the rotated part.
INLINE bool takes_vectors(const Params& p) {
  bool aligned = vector_aligned(p.cos, p.sin);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const Side& side = p.sides[i];
    const bool divides = side.size % 8 == 0 && side.rotary_size % (p.interleaved ? 8 : 16) == 0;
    aligned &= !side.heads || (divides && side.placement.rows_are_aligned(p.sources[i]) &&
                               vector_aligned(p.targets[i], p.norm_weights[i]));
  }
  return aligned;
}

extern "C" __global__ void __launch_bounds__(kThreads, 4) prepare_layer(const __grid_constant__ Params p) {
  follow_previous_launch();
  takes_vectors(p) ? prepare_row<8>(p) : prepare_row<1>(p);
  reset_queues(p);
  p.cleared_size % 8 ? clear<1>(p) : clear<8>(p);
}
