// The interface to one instruction set's build of simd/. Only plain data crosses it: an inline function that both sides
// used could be linked in its AVX-512 form, and then run on a CPU without AVX-512.
#pragma once

#include <cstdint>

#include "cpu/element_type.h"
#include "cpu/matmul/kernels.h"
#include "cpu/recurrent/kernels.h"

namespace kvplug::cpu {

// Float rows are padded to this many values: a cache line, and whole vectors on every instruction set.
constexpr int kRowPadding = 16;

// One sequence's keys or values, starting at the pass's first KV head.
struct PagedRows {
  const char* base;
  ElementType type;
  const int32_t* blocks;
  int64_t block_size;
  int64_t offset;      // the position of key 0
  int64_t row_bytes;   // from one position to the next within a block
  int64_t head_bytes;  // from one KV head to the next
  int size;            // elements in a head
  int padded_size;
};

// The keys that a query row sees: all of [begin, dense_end), and of [dense_end, end) those that its tree shows.
struct RowMask {
  int64_t begin, dense_end, end;
  const int32_t* tree_bits;  // bit j is key dense_end + j
  const int32_t* depths;     // of those keys
  int64_t min_depth;         // that the window reaches
};

// Attention of some query rows over the keys [begin, end) of one sequence. Scores are in log2 units.
struct Pass {
  const float* queries;  // [heads][rows][keys.padded_size + rotary.padded_size], scaled
  const RowMask* masks;  // [rows]
  int heads, rows;
  PagedRows keys, values;
  PagedRows rotary;  // the end of each key, if its size is not 0
  int64_t begin, end;
  float softcap;
  // If `paired`, each float32 of the queries and keys holds two bfloat16 values. Scaling the queries would round those,
  // so the scores are multiplied by `score_scale` instead.
  bool paired;
  float score_scale;
  // If `rounded`, prefill multiplies in int16. The keys then have an even size and no rotary part, and are not the
  // values.
  bool rounded;
  bool winograd;  // whether it then trades multiplications for additions, which changes no result

  // The results: the state of the online softmax after the last key.
  float* maxima;    // [heads][rows]: near the largest score
  float* sums;      // [heads][rows]: of 2^(score - maximum)
  float* weighted;  // [heads][rows][values.padded_size]: the sum of weight * value
};

struct PassKernel {
  int64_t (*scratch_floats)(const Pass&);
  void (*run)(const Pass&, float* scratch);
};

// Padded rows to be summed, each multiplied by its factor.
struct WeightedRows {
  const float *rows, *factors;
  int64_t count, stride;
};

struct Kernels {
  const char* name;
  bool has_bf16_dot;      // see Pass::paired
  bool has_short_dot;     // see Pass::rounded
  bool has_spare_adders;  // see Pass::winograd
  PassKernel decode;      // few rows, any number of heads
  PassKernel prefill;     // many rows, one head
  // Converts a row to float32, multiplies it by `factor`, and pads it.
  void (*upcast)(ElementType type, const void* stored, float* values, int64_t count, float factor);
  // Rounds to nearest even. Quantised types store values / scale, saturated.
  void (*downcast)(ElementType type, const float* values, void* stored, int64_t count, float scale);
  // Stores the sum in an unquantised type.
  void (*weighted_sum)(ElementType type, const WeightedRows& terms, void* stored, int64_t count);
  // Does at least `flops` float32 operations at the core's peak rate, and returns their number.
  int64_t (*multiply_add)(int64_t flops);
  recurrent::Kernels recurrent;
  const matmul::Kernels* matmul;
};

// Returns the best kernels that this CPU runs, or those that KVPLUG_CPU_ISA names. Throws if it cannot run those.
const Kernels& select_kernels();

// Returns the names of the kernels that this CPU runs, best first, separated by spaces.
const char* available_kernels();

}  // namespace kvplug::cpu
