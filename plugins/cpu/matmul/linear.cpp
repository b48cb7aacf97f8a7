#include "cpu/matmul/linear.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/matmul/rows.h"

namespace kvplug::cpu::matmul {
namespace {

// More rows are taken a batch at a time, which bounds the memory for their prepared form.
constexpr int64_t kBatchRows = 88 * kRowUnit;
// A chunk of rows stays in the L2 cache while the panels pass it. It is tall enough to hide their loads in any case.
constexpr int64_t kChunkBytes = 256 * 1024, kMinChunkRows = 8 * kRowUnit;
// A thread is worth waking for so many bytes of weights, counted once for each row.
constexpr int64_t kWorkerBytes = 32 * 1024;

int64_t workers_for(int64_t rows, std::span<const Matrix> matrices) {
  int64_t bytes = 0;
  for (const Matrix& matrix : matrices) bytes += matrix.panels() * matrix.panel_bytes();
  return bytes * rows / kWorkerBytes;
}

// The memory of the thread that builds a pipeline: for a product's rows, and for an MLP's inner rows.
thread_local AlignedBuffer shared_rows, shared_inner_rows;

// A product's rows, which the workers share.
class Operand {
 public:
  Operand(const Pipeline& pipeline, std::span<const Matrix> matrices, int64_t count, AlignedBuffer& buffer)
      : arithmetic_(arithmetic_for(*pipeline.kernels().matmul, matrices)),
        count_(count),
        size_(matrices[0].inputs()),
        buffer_(buffer) {
    buffer.reserve(PreparedRows::floats(arithmetic_, count_, size_));  // a later stage may yet move it
  }

  // Makes these floats the rows. If they are few, each worker prepares its own copy sooner than it could get one.
  void read(Pipeline& pipeline, const float* rows, Norm norm) {
    source_ = rows;
    norm_ = norm;
    is_private_ = count_ <= kRowUnit;
    if (!is_private_) pipeline.add(for_rows(count_, [*this](int64_t first, int64_t end) { prepare(first, end); }));
  }

  // A worker calls this before it first multiplies.
  void enter() const {
    if (!is_private_) return;
    own_buffer().reserve(PreparedRows::floats(arithmetic_, count_, size_));
    prepare(0, count_);
  }

  PreparedRows rows() const { return {arithmetic_, count_, size_, (is_private_ ? own_buffer() : buffer_).data()}; }

 private:
  static AlignedBuffer& own_buffer() {
    thread_local AlignedBuffer buffer;
    return buffer;
  }

  void prepare(int64_t first, int64_t end) const {
    const PreparedRows prepared = rows();
    for (int64_t row = first; row < end; ++row) prepared.set(row, source_ + row * size_, size_, norm_);
  }

  const Arithmetic& arithmetic_;
  int64_t count_, size_;
  AlignedBuffer& buffer_;
  const float* source_ = nullptr;
  Norm norm_;
  bool is_private_ = false;
};

// Cuts a product into tasks: a chunk of rows times a panel, with the panels of one chunk following each other.
class Grid {
 public:
  Grid(const PreparedRows& rows, int64_t panels, bool is_packed, int64_t threads)
      : rows_(rows.count()), panels_(panels) {
    // A panel that has to be packed first is used for all the rows at once.
    if (!is_packed) return;
    chunks_ = divide_up(rows_, std::max(kChunkBytes / rows.row_bytes(), kMinChunkRows));
    // With whole chunks to itself, a worker reads mostly what it wrote in the stage before.
    if (rows_ >= threads * kMinChunkRows) chunks_ = divide_up(chunks_, threads) * threads;
  }

  int64_t tasks() const { return chunks_ * panels_; }
  int64_t panel(int64_t task) const { return task % panels_; }
  Chunk chunk(int64_t task) const {
    if (chunks_ == 1) return {0, rows_};
    const int64_t index = task / panels_, first = first_row(index);
    return {first, std::min(first_row(index + 1), rows_) - first};
  }

 private:
  int64_t first_row(int64_t chunk) const { return divide_up(divide_up(rows_, kRowUnit) * chunk, chunks_) * kRowUnit; }

  int64_t rows_, panels_, chunks_ = 1;
};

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

int64_t count_panels(std::span<const Matrix> matrices) {
  int64_t panels = 0;
  for (const Matrix& matrix : matrices) panels += matrix.panels();
  return panels;
}

class Multiplying : public Stage {
 public:
  Multiplying(const Pipeline& pipeline, const Operand& operand, std::span<const Matrix> matrices, Target target)
      : operand_(operand),
        matrices_(matrices),
        target_(target),
        grid_(operand.rows(), count_panels(matrices), matrices[0].is_packed(), pipeline.threads()) {
    tasks = grid_.tasks();
  }

  void enter() const override { operand_.enter(); }

  void run(int64_t task) const override {
    const Chunk chunk = grid_.chunk(task);
    const auto [matrix, panel, column] = Place(matrices_, grid_.panel(task));
    const auto [rows, stride, bias, residual] = target_;
    const int64_t at = chunk.first * stride + column;
    const Target part{rows + at, stride, advanced(bias, column), advanced(residual, at)};
    operand_.rows().multiply(chunk, *matrix, panel, part, matrix->outputs() - panel * kPanel);
  }

  int64_t prefetch(int64_t task) const override {
    const Place place(matrices_, grid_.panel(task));
    return place.matrix->prefetch(place.panel);
  }

 private:
  Operand operand_;
  std::span<const Matrix> matrices_;
  Target target_;
  Grid grid_;
};

// A panel of the gate and of the up projection makes one block of the down projection's rows.
class Gating : public Stage {
  static_assert(kPanel == kBlock);

 public:
  Gating(const Pipeline& pipeline, const GatedMlp& mlp, const Operand& operand, const Operand& inner)
      : kernels_(*pipeline.kernels().matmul),
        gate_(mlp.matrices[0]),
        up_(mlp.matrices[1]),
        activation_(mlp.activation),
        operand_(operand),
        inner_(inner),
        grid_(operand.rows(), gate_.panels(), gate_.is_packed(), pipeline.threads()) {
    tasks = grid_.tasks();
  }

  void enter() const override { operand_.enter(); }

  void run(int64_t task) const override {
    thread_local AlignedBuffer buffer;
    const PreparedRows rows = operand_.rows(), inner = inner_.rows();
    const Chunk chunk = grid_.chunk(task);
    const int64_t panel = grid_.panel(task), count = chunk.count * kPanel;
    float* gates = buffer.reserve(2 * count);
    rows.multiply(chunk, gate_, panel, {gates, kPanel}, kPanel);
    rows.multiply(chunk, up_, panel, {gates + count, kPanel}, kPanel);
    kernels_.gate(activation_, gates, gates + count, count);
    inner.set_block(chunk, panel, gates);  // past the last column the weights are 0, and so are the gates
  }

  int64_t prefetch(int64_t task) const override {
    return gate_.prefetch(grid_.panel(task)) + up_.prefetch(grid_.panel(task));
  }

 private:
  const Kernels& kernels_;
  const Matrix &gate_, &up_;
  Activation activation_;
  Operand operand_, inner_;
  Grid grid_;
};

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
  Pipeline pipeline(executor, threads);
  pipeline.add(Loop(std::ssize(groups), prepare));
  pipeline.add(Loop(std::ssize(groups) * panels, multiply),
               workers_for(std::min(routed.count, kBatchRows), {&first, 1}));
  pipeline.run();
}

}  // namespace

void add_stages(Pipeline& pipeline, const Linear& linear) {
  const int64_t inputs = linear.matrices[0].inputs();
  int64_t width = 0;
  for (const Matrix& matrix : linear.matrices) width += matrix.outputs();
  for (int64_t first = 0; first < linear.count; first += kBatchRows) {
    const int64_t count = std::min(kBatchRows, linear.count - first);
    Operand rows(pipeline, linear.matrices, count, shared_rows);
    rows.read(pipeline, linear.rows + first * inputs, linear.norm);
    const Target target{linear.output + first * width, width, linear.bias, advanced(linear.residual, first * width)};
    pipeline.add(Multiplying(pipeline, rows, linear.matrices, target), workers_for(count, linear.matrices));
  }
}

void add_stages(Pipeline& pipeline, const GatedMlp& mlp) {
  const auto down = mlp.matrices.last(1);
  const int64_t inputs = mlp.matrices[0].inputs(), width = down[0].outputs();
  for (int64_t first = 0; first < mlp.count; first += kBatchRows) {
    const int64_t count = std::min(kBatchRows, mlp.count - first);
    Operand rows(pipeline, mlp.matrices.first(2), count, shared_rows);
    rows.read(pipeline, mlp.rows + first * inputs, mlp.norm);
    const Operand inner(pipeline, down, count, shared_inner_rows);
    pipeline.add(Gating(pipeline, mlp, rows, inner), workers_for(count, mlp.matrices));
    const Target target{mlp.output + first * width, width, nullptr, advanced(mlp.residual, first * width)};
    pipeline.add(Multiplying(pipeline, inner, down, target));
  }
}

void rotate_rows(const cpu::Kernels& kernels, const Rotation& rotation, float* rows, int64_t width, int64_t first,
                 int64_t end) {
  const auto& [cos, sin, heads, half] = rotation;
  for (int64_t row = first; row < end; ++row) {
    kernels.matmul->rotate(rows + row * width, heads, half, cos + row * half, sin + row * half);
  }
}

void run_routed(const Executor& executor, int64_t threads, const RoutedLinear& routed) {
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
