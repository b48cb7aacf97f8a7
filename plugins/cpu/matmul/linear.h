// The products that the ops of py_plugins/kvplug/ops/cpu compute. Whoever builds these has checked their sizes.
#pragma once

#include <span>

#include "cpu/executor.h"
#include "cpu/matmul/matrix.h"

namespace kvplug::cpu::matmul {

// The rotary embedding of a result's first heads.
struct Rotation {
  const float *cos = nullptr, *sin = nullptr;  // [count][half]
  int64_t heads = 0, half = 0;
};

// output = norm(rows) * the matrices, side by side, + bias + residual, and then rotated.
struct Linear {
  const float* rows;
  int64_t count;
  Norm norm;
  std::span<const Matrix> matrices;
  const float *bias, *residual;  // or null
  Rotation rotation;
  float* output;
};

// output = (activation(norm(rows) * gate) * (norm(rows) * up)) * down + residual
struct GatedMlp {
  const float* rows;
  int64_t count;
  Norm norm;
  std::span<const Matrix, 3> matrices;  // gate, up and down
  Activation activation;
  const float* residual;  // or null
  float* output;
};

// Each row times the matrix of its own expert.
struct RoutedLinear {
  const float* rows;
  int64_t count;
  const int64_t* experts;
  std::span<const Matrix> matrices;
  float* output;
};

// `threads` is how many the executor is thought to have. Only the speed depends on it.
void run(const Executor& executor, int64_t threads, const Linear& linear);
void run(const Executor& executor, int64_t threads, const GatedMlp& mlp);
void run(const Executor& executor, int64_t threads, const RoutedLinear& routed);

// Writes the matrix's columns as rows: the embeddings of `ids`.
void read_columns(const Executor& executor, const Matrix& matrix, std::span<const int64_t> ids, float* output);

}  // namespace kvplug::cpu::matmul
