// The products that the ops of py_plugins/kvplug/ops/cpu compute. Whoever builds these has checked their sizes.
#pragma once

#include <span>

#include "cpu/matmul/matrix.h"
#include "cpu/pipeline.h"

namespace kvplug::cpu::matmul {

constexpr int64_t kRowUnit = 12;  // whole tiles on every instruction set

// The rotary embedding of a result's first heads.
struct Rotation {
  const float *cos = nullptr, *sin = nullptr;  // [count][half]
  int64_t heads = 0, half = 0;
};

// output = norm(rows) * the matrices, side by side, + bias + residual
struct Linear {
  const float* rows;
  int64_t count;
  Norm norm;
  std::span<const Matrix> matrices;
  const float *bias, *residual;  // or null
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
  float* output;          // may be the rows
};

// Each row times the matrix of its own expert.
struct RoutedLinear {
  const float* rows;
  int64_t count;
  const int64_t* experts;
  std::span<const Matrix> matrices;
  float* output;
};

// Returns a stage that calls visit(first, end) for runs of rows.
template <class Visit>
auto for_rows(int64_t count, Visit visit) {
  return Loop((count + kRowUnit - 1) / kRowUnit,
              [=](int64_t task) { visit(task * kRowUnit, std::min(count, (task + 1) * kRowUnit)); });
}

// The thread that adds stages lends them its buffers, and so must be the one that runs the pipeline.
void add_stages(Pipeline& pipeline, const Linear& linear);
void add_stages(Pipeline& pipeline, const GatedMlp& mlp);

void run_routed(const Executor& executor, int64_t threads, const RoutedLinear& routed);

void rotate_rows(const cpu::Kernels& kernels, const Rotation& rotation, float* rows, int64_t width, int64_t first,
                 int64_t end);

// Writes the matrix's columns as rows: the embeddings of `ids`.
void read_columns(const Executor& executor, const Matrix& matrix, std::span<const int64_t> ids, float* output);

}  // namespace kvplug::cpu::matmul
