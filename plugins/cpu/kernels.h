// What one instruction set's build of simd/ offers. Only plain data crosses this line: an inline function
// used on both sides could be linked in its AVX-512 form and run on a CPU without it.
#pragma once

#include <cstdint>

#include "cpu/element_type.h"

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

// The keys that a query row sees: all of [begin, solid_end), and of [solid_end, end) those that its tree shows.
struct RowMask {
  int64_t begin, solid_end, end;
  const int32_t* tree_bits;  // bit j is key solid_end + j
  const int32_t* depths;     // of those keys
  int64_t least_depth;       // that the window reaches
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
  // Each float32 of the queries and keys is really two bfloat16 values. Scaling would round those, so scores take it.
  bool paired;
  float score_scale;

  float* maxima;    // [heads][rows]: near the largest score
  float* sums;      // [heads][rows]: of 2^(score - maximum)
  float* weighted;  // [heads][rows][values.padded_size]: the values under those weights
};

struct PassKernel {
  int64_t (*scratch_floats)(const Pass&);
  void (*run)(const Pass&, float* scratch);
};

// The sum of some padded rows, each under a factor.
struct Mixture {
  const float *rows, *factors;
  int64_t count, stride;
};

struct Kernels {
  const char* name;
  bool takes_pairs;    // see Pass::paired
  PassKernel decode;   // few rows, any number of heads
  PassKernel prefill;  // many rows, one head
  // Gives a padded row of stored * factor.
  void (*widen)(ElementType type, const void* stored, float* values, int64_t count, float factor);
  // Rounds to nearest even. Quantised types store values / scale, saturated.
  void (*narrow)(ElementType type, const float* values, void* stored, int64_t count, float scale);
  void (*mix)(ElementType type, const Mixture& mixture, void* stored, int64_t count);  // to an unquantised type
  // Does at least `flops` float32 operations at the core's peak rate, and returns their number.
  int64_t (*multiply_add)(int64_t flops);
};

// The best kernels that this CPU runs, or those that KVPLUG_CPU_ISA names. Throws if it cannot run those.
const Kernels& select_kernels();

// The names of those that this CPU runs, best first, separated by spaces.
const char* available_kernels();

}  // namespace kvplug::cpu
