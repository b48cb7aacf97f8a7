// The interface to one instruction set's build of matmul/simd. As in cpu/kernels.h, only plain data crosses it.
#pragma once

#include <cstdint>

#include "cpu/element_type.h"

namespace kvplug::cpu::matmul {

constexpr int kPanel = 32;  // columns that are packed together
constexpr int kBlock = 32;  // inputs that are packed together, and whose int8 activations share a scale

// How a block of a panel holds its values. A quad is four inputs of one column, which is what a dot product takes.
enum class Values : int {
  int4,       // [8][16] quads, plus 8: column c in the low nibbles, and c + 16 in the high ones
  wide_int4,  // those with a byte each, in the order of int8
  int8,       // [8][32] quads, plus 128
  fp8,        // [32 inputs][32 columns], like the next two
  float16,
  float32,
  bfloat16,  // [32 inputs][16] words: column c in the low half, and c + 16 in the high one
};

// A panel is a run of blocks. Each has its values, then its rows of scales, then as many rows of bfloat16 zero points.
struct Format {
  Values values;
  ElementType scale_type;
  int scale_rows;  // each serves an equal share of the block's inputs; 0 for plain floats
  bool has_zero_points;
  int scales_at, zero_points_at, block_bytes;
  int64_t blocks;
};

// One block of one row's activations, in either of two forms.
struct FloatBlock {
  float values[kBlock];
};

struct QuantisedBlock {
  int8_t values[kBlock];
  float scale;
  float sum;                        // of the values
  uint32_t int4_start, int8_start;  // a dot product starts from these, which cancel the offset of the weights
};

struct Norm {
  const float* weight = nullptr;  // of an RMS norm, or null for no norm
  float epsilon = 0;
};

// Where a panel's 32 results for each row go, and what is added to them.
struct Target {
  float* rows;
  int64_t stride;
  const float* bias = nullptr;
  const float* residual = nullptr;  // with the same stride
};

// Some rows times one panel. The rows lie in tiles, of which the last may be short: [tile][block][row of the tile].
struct Product {
  const Format& format;
  const char* panel;
  const void* tiles;
  int64_t rows;
  Target target;
  float* scratch;  // as large as the panel would be in float32
};

// The kernels for one form of the activations.
struct Arithmetic {
  int tile_rows, block_bytes;
  // Norms a row, and writes each of its blocks `stride` blocks after the last.
  void (*prepare)(const float* row, int64_t size, Norm norm, void* blocks, int64_t stride);
  void (*multiply)(const Product&);
};

enum class Activation : int { silu, tanh_gelu };

struct Kernels {
  Arithmetic floats, integers;
  // gate = activation(gate) * up, for a multiple of kPanel values.
  void (*gate)(Activation, float* gate, const float* up, int64_t count);
  // The rotate-half rotary embedding of a row's first heads, each of 2 * half values.
  void (*rotate)(float* row, int64_t heads, int64_t half, const float* cos, const float* sin);
  // Writes the first `size` weights of one of a panel's columns.
  void (*read_column)(const Format&, const char* panel, int column, float* values, int64_t size);
};

}  // namespace kvplug::cpu::matmul
