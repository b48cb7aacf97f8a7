#include "cpu/matmul/linear.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/matmul/rows.h"
#include "cpu/matmul/stages.h"

namespace kvplug::cpu::matmul {
namespace {

constexpr int64_t kRowUnit = 12;  // whole tiles on every instruction set
// More rows are taken a batch at a time, which bounds the memory for their prepared form.
constexpr int64_t kBatchRows = 88 * kRowUnit;
// A chunk of rows stays in the L2 cache while the panels pass it. It is tall enough to hide their loads in any case.
constexpr int64_t kChunkBytes = 256 * 1024, kMinChunkRows = 8 * kRowUnit;
// A thread is worth waking for so many bytes of weights, counted once for each row.
constexpr int64_t kWorkerBytes = 32 * 1024;

int64_t workers_for(int64_t threads, int64_t rows, std::span<const Matrix> matrices) {
  int64_t bytes = 0;
  for (const Matrix& matrix : matrices) bytes += matrix.panels() * matrix.panel_bytes();
  return std::clamp<int64_t>(bytes * std::min(rows, kBatchRows) / kWorkerBytes, 1, threads);
}

// The memory is the calling thread's, and holds one set of rows for each slot.
PreparedRows rows_for(const Executor& executor, std::span<const Matrix> matrices, int64_t count, int slot = 0) {
  thread_local AlignedBuffer buffers[2];
  const Arithmetic& arithmetic = arithmetic_for(*executor.kernels.matmul, matrices);
  const int64_t size = matrices[0].inputs();
  return {arithmetic, count, size, buffers[slot].reserve(PreparedRows::floats(arithmetic, count, size))};
}

// Cuts a product into tasks: a chunk of rows times a panel, with the panels of one chunk following each other.
class Grid {
 public:
  Grid(const PreparedRows& rows, int64_t panels, bool is_packed) : rows_(rows.count()), panels_(panels) {
    // A panel that has to be packed first is used for all the rows at once.
    const int64_t limit = is_packed ? std::max(kChunkBytes / rows.row_bytes(), kMinChunkRows) : rows_;
    height_ = divide_up(divide_up(rows_, divide_up(rows_, limit)), kRowUnit) * kRowUnit;
  }

  int64_t tasks() const { return divide_up(rows_, height_) * panels_; }
  int64_t panel(int64_t task) const { return task % panels_; }
  Chunk chunk(int64_t task) const {
    const int64_t first = task / panels_ * height_;
    return {first, std::min(height_, rows_ - first)};
  }

 private:
  int64_t rows_, panels_, height_;
};

template <class Visit>
Stage for_each_row(int64_t count, Visit visit) {
  return {divide_up(count, kRowUnit), [=](int64_t task) {
            for (int64_t row = task * kRowUnit; row < std::min(count, (task + 1) * kRowUnit); ++row) visit(row);
          }};
}

Stage preparing(const PreparedRows& prepared, const float* rows, int64_t size, Norm norm) {
  return for_each_row(prepared.count(),
                      [=, &prepared](int64_t row) { prepared.set(row, rows + row * size, size, norm); });
}

// A panel of several matrices that stand side by side.
struct Place {
  const Matrix* matrix;
  int64_t panel, column;

  Place(std::span<const Matrix> matrices, int64_t index) : matrix(matrices.data()), panel(index), column(0) {
    for (; panel >= matrix->panels(); ++matrix) {
      panel -= matrix->panels();
      column += matrix->outputs();
    }
    column += panel * kPanel;
  }
};

const float* advanced(const float* values, int64_t count) { return values ? values + count : nullptr; }

Stage multiplying(const PreparedRows& rows, std::span<const Matrix> matrices, Target target) {
  int64_t panels = 0;
  for (const Matrix& matrix : matrices) panels += matrix.panels();
  const Grid grid(rows, panels, matrices[0].is_packed());
  const auto multiply = [=, &rows](int64_t task) {
    const Chunk chunk = grid.chunk(task);
    const auto [matrix, panel, column] = Place(matrices, grid.panel(task));
    const int64_t at = chunk.first * target.stride + column;
    const Target part{target.rows + at, target.stride, advanced(target.bias, column), advanced(target.residual, at)};
    rows.multiply(chunk, *matrix, panel, part, matrix->outputs() - panel * kPanel);
  };
  const auto prefetch = [=](int64_t task) {
    const Place place(matrices, grid.panel(task));
    place.matrix->prefetch_start(place.panel);
  };
  return {grid.tasks(), multiply, prefetch};
}

// A panel of the gate and of the up projection makes one block of the down projection's rows.
Stage gating(const Kernels& kernels, const GatedMlp& mlp, const PreparedRows& rows, const PreparedRows& inner) {
  static_assert(kPanel == kBlock);
  const Matrix &gate = mlp.matrices[0], &up = mlp.matrices[1];
  const Grid grid(rows, gate.panels(), gate.is_packed());
  const auto multiply = [&, grid](int64_t task) {
    thread_local AlignedBuffer buffer;
    const Chunk chunk = grid.chunk(task);
    const int64_t panel = grid.panel(task), count = chunk.count * kPanel;
    float* gates = buffer.reserve(2 * count);
    rows.multiply(chunk, gate, panel, {gates, kPanel}, kPanel);
    rows.multiply(chunk, up, panel, {gates + count, kPanel}, kPanel);
    kernels.gate(mlp.activation, gates, gates + count, count);
    const int64_t columns = std::min<int64_t>(kPanel, gate.outputs() - panel * kPanel);
    for (int64_t row = 0; row < chunk.count; ++row)
      inner.set(chunk.first + row, gates + row * kPanel, columns, {}, panel);
  };
  const auto prefetch = [&, grid](int64_t task) {
    gate.prefetch_start(grid.panel(task));
    up.prefetch_start(grid.panel(task));
  };
  return {grid.tasks(), multiply, prefetch};
}

// Some of one expert's rows.
struct Group {
  const Matrix& matrix;
  const int64_t* members;
  PreparedRows rows;
};

void run_groups(const Executor& executor, int64_t threads, const RoutedLinear& routed, std::span<const Group> groups) {
  const Matrix& first = routed.matrices[0];
  const int64_t inputs = first.inputs(), outputs = first.outputs(), panels = first.panels();
  const auto prepare = [&](int64_t task) {
    const Group& group = groups[task];
    for (int64_t i = 0; i < group.rows.count(); ++i) group.rows.set(i, routed.rows + group.members[i] * inputs, inputs);
  };
  const auto multiply = [&](int64_t task) {
    thread_local AlignedBuffer buffer;
    const Group& group = groups[task / panels];
    const int64_t count = group.rows.count(), column = task % panels * kPanel;
    float* results = buffer.reserve(count * kPanel);
    group.rows.multiply({0, count}, group.matrix, task % panels, {results, kPanel}, kPanel);
    for (int64_t i = 0; i < count; ++i) {
      float* to = routed.output + group.members[i] * outputs + column;
      std::copy_n(results + i * kPanel, std::min<int64_t>(kPanel, outputs - column), to);
    }
  };
  const Stage stages[] = {{std::ssize(groups), prepare}, {std::ssize(groups) * panels, multiply}};
  run_stages(executor, workers_for(threads, routed.count, {&first, 1}), stages);
}

}  // namespace

void run(const Executor& executor, int64_t threads, const Linear& linear) {
  const int64_t inputs = linear.matrices[0].inputs();
  int64_t width = 0;
  for (const Matrix& matrix : linear.matrices) width += matrix.outputs();
  for (int64_t first = 0; first < linear.count; first += kBatchRows) {
    const PreparedRows rows = rows_for(executor, linear.matrices, std::min(kBatchRows, linear.count - first));
    const Target target{linear.output + first * width, width, linear.bias, advanced(linear.residual, first * width)};
    const auto rotate = [&](int64_t row) {
      const auto& [cos, sin, heads, half] = linear.rotation;
      const int64_t angles = (first + row) * half;
      executor.kernels.matmul->rotate(target.rows + row * width, heads, half, cos + angles, sin + angles);
    };
    const Stage stages[] = {
        preparing(rows, linear.rows + first * inputs, inputs, linear.norm),
        multiplying(rows, linear.matrices, target),
        for_each_row(rows.count(), rotate),
    };
    run_stages(executor, workers_for(threads, rows.count(), linear.matrices),
               {stages, linear.rotation.heads ? 3u : 2u});
  }
}

void run(const Executor& executor, int64_t threads, const GatedMlp& mlp) {
  const auto down = mlp.matrices.last(1);
  const int64_t inputs = mlp.matrices[0].inputs(), width = down[0].outputs();
  for (int64_t first = 0; first < mlp.count; first += kBatchRows) {
    const PreparedRows rows = rows_for(executor, mlp.matrices.first(2), std::min(kBatchRows, mlp.count - first));
    const PreparedRows inner = rows_for(executor, down, rows.count(), 1);
    const Stage stages[] = {
        preparing(rows, mlp.rows + first * inputs, inputs, mlp.norm),
        gating(*executor.kernels.matmul, mlp, rows, inner),
        multiplying(inner, down, {mlp.output + first * width, width, nullptr, advanced(mlp.residual, first * width)}),
    };
    run_stages(executor, workers_for(threads, rows.count(), mlp.matrices), stages);
  }
}

void run(const Executor& executor, int64_t threads, const RoutedLinear& routed) {
  thread_local AlignedBuffer buffer;
  std::vector<int64_t> order(routed.count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t row) { return routed.experts[row]; });

  const Arithmetic& arithmetic = arithmetic_for(*executor.kernels.matmul, routed.matrices);
  const int64_t inputs = routed.matrices[0].inputs(), row_floats = PreparedRows::floats(arithmetic, 1, inputs);
  float* memory = buffer.reserve(std::min(kBatchRows, routed.count) * row_floats);
  for (int64_t first = 0; first < routed.count; first += kBatchRows) {
    const int64_t last = std::min(first + kBatchRows, routed.count);
    std::vector<Group> groups;
    for (int64_t start = first, end = first; start < last; start = end) {
      const int64_t expert = routed.experts[order[start]];
      while (end < std::min(last, start + kMinChunkRows) && routed.experts[order[end]] == expert) ++end;
      const PreparedRows rows(arithmetic, end - start, inputs, memory + (start - first) * row_floats);
      groups.push_back({routed.matrices[expert], &order[start], rows});
    }
    run_groups(executor, threads, routed, groups);
  }
}

void read_columns(const Executor& executor, const Matrix& matrix, std::span<const int64_t> ids, float* output) {
  const int64_t size = matrix.inputs();
  executor.for_rows(std::ssize(ids), size, [&](int64_t row, int64_t end) {
    thread_local AlignedBuffer buffer;
    for (; row < end; ++row) {
      const char* panel = matrix.panel(ids[row] / kPanel, buffer);
      executor.kernels.matmul->read_column(matrix.format(), panel, int(ids[row] % kPanel), output + row * size, size);
    }
  });
}

}  // namespace kvplug::cpu::matmul
