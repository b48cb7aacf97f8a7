// From a checked call of an op that multiplies by packed matrices to the code in plugins/cpu/matmul.
#include "ort/matmul_ops.h"

#include "cpu/matmul/linear.h"
#include "ort/cpu_op.h"
#include "ort/offered_matrices.h"
#include "ort/schemas.gen.h"

namespace kvplug::ort {
namespace {

namespace matmul = cpu::matmul;
using Matrices = std::span<const matmul::Matrix>;
using MatmulCompute = void (*)(const Call&, const cpu::Executor&, Matrices);

void check_size(const char* what, int64_t found, int64_t needed) {
  if (found != needed) refuse(what, " is ", found, ", but must be ", needed, " for these matrices.");
}

void check_matrix(const matmul::Matrix& matrix, int64_t inputs, int64_t outputs) {
  check_size("inputs", inputs, matrix.inputs());
  check_size("outputs", outputs, matrix.outputs());
}

const float* optional_input(const Call& call, const char* name) {
  return call.find(name) ? call.input(name).as<float>() : nullptr;
}

// An empty vector stands for none.
const float* vector_input(const Call& call, const char* name, const char* dim) {
  const Tensor& found = call.input(name);
  if (!found.shape[0]) return nullptr;
  check_size(name, found.shape[0], call.size(dim));
  return found.as<float>();
}

matmul::Norm norm_of(const Call& call) {
  return {vector_input(call, "norm_weight", "inputs"), call.attributes.floats("epsilon")[0]};
}

float* output_of(const Call& call) { return static_cast<float*>(call.output("output")); }

void project(const Call& call, const cpu::Executor& executor, Matrices matrices, const matmul::Rotation& rotation) {
  int64_t width = 0;
  for (const matmul::Matrix& matrix : matrices) {
    check_size("inputs", call.size("inputs"), matrix.inputs());
    width += matrix.outputs();
  }
  check_size("outputs", call.size("outputs"), width);
  const matmul::Linear linear{
      .rows = call.input("rows").as<float>(),
      .count = call.size("tokens"),
      .norm = norm_of(call),
      .matrices = matrices,
      .bias = vector_input(call, "bias", "outputs"),
      .residual = optional_input(call, "residual"),
      .rotation = rotation,
      .output = output_of(call),
  };
  matmul::run(executor, call.attributes.integer("threads"), linear);
}

void linear(const Call& call, const cpu::Executor& executor, Matrices matrices) {
  project(call, executor, matrices, {});
}

void rotary_linear(const Call& call, const cpu::Executor& executor, Matrices matrices) {
  const int64_t heads = call.attributes.integer("rotated_heads"), half = call.size("half_size");
  if (heads * half > call.size("outputs") / 2) refuse("the rotated heads are wider than the output.");
  project(call, executor, matrices, {call.input("cos").as<float>(), call.input("sin").as<float>(), heads, half});
}

void gated_mlp(const Call& call, const cpu::Executor& executor, Matrices matrices) {
  check_size("the number of matrices", std::ssize(matrices), 3);
  for (const matmul::Matrix& matrix : matrices.first(2))
    check_matrix(matrix, call.size("inputs"), matrices[2].inputs());
  check_size("outputs", call.size("outputs"), matrices[2].outputs());
  const matmul::GatedMlp mlp{
      .rows = call.input("rows").as<float>(),
      .count = call.size("tokens"),
      .norm = norm_of(call),
      .matrices = matrices.first<3>(),
      .activation = matmul::Activation(call.attributes.integer("activation")),
      .residual = optional_input(call, "residual"),
      .output = output_of(call),
  };
  matmul::run(executor, call.attributes.integer("threads"), mlp);
}

void routed_linear(const Call& call, const cpu::Executor& executor, Matrices matrices) {
  const int64_t inputs = call.size("inputs"), outputs = call.size("outputs"), tokens = call.size("tokens");
  for (const matmul::Matrix& matrix : matrices) check_matrix(matrix, inputs, outputs);
  const int64_t* experts = call.input("experts").as<int64_t>();
  for (const int64_t expert : std::span(experts, tokens)) {
    if (expert < 0 || expert >= std::ssize(matrices)) {
      refuse("experts holds ", expert, ", but must be from 0 to ", matrices.size() - 1, ".");
    }
  }
  const matmul::RoutedLinear routed{call.input("rows").as<float>(), tokens, experts, matrices, output_of(call)};
  matmul::run(executor, call.attributes.integer("threads"), routed);
}

void embedding(const Call& call, const cpu::Executor& executor, Matrices matrices) {
  const int64_t size = matrices[0].outputs();
  check_size("outputs", call.size("outputs"), matrices[0].inputs());
  const int64_t* given = call.input("ids").as<int64_t>();
  std::vector<int64_t> ids(given, given + call.size("tokens"));
  for (int64_t& id : ids) {
    if (id < -size || id >= size) refuse("ids holds ", id, ", but the table has ", size, " rows.");
    if (id < 0) id += size;  // as in Gather
  }
  matmul::read_columns(executor, matrices[0], ids, output_of(call));
}

class MatmulNode : public Node {
 public:
  MatmulNode(const OpSchema& schema, const KernelInfo* info, MatmulCompute body) : Node(schema, info), body_(body) {
    for (const int64_t index : attributes.ints("matrices")) {
      if (index >= std::ssize(offered_matrices)) {
        refuse("this op only exists inside a session that kvplug creates. Load the model as it was exported.");
      }
      matrices_.emplace_back(offered_matrices[index]);
    }
  }

  void run(const Call& call) const override { body_(call, executor_for(call, kernels_), matrices_); }

 private:
  const MatmulCompute body_;
  const cpu::Kernels& kernels_ = cpu::select_kernels();
  std::vector<matmul::Matrix> matrices_;
};

class MatmulOp : public CpuOp {
 public:
  MatmulOp(const OpSchema& schema, MatmulCompute body) : CpuOp({{schema, nullptr}}), body_(body) {}

  Node* create_node(const OpVersion& version, const KernelInfo* info) const override {
    return new MatmulNode(version.schema, info, body_);
  }

 private:
  const MatmulCompute body_;
};

}  // namespace

std::vector<const Op*> create_matmul_ops() {
  return {
      new MatmulOp(schemas::Linear_v1(), linear),       new MatmulOp(schemas::RotaryLinear_v1(), rotary_linear),
      new MatmulOp(schemas::GatedMLP_v1(), gated_mlp),  new MatmulOp(schemas::RoutedLinear_v1(), routed_linear),
      new MatmulOp(schemas::Embedding_v1(), embedding),
  };
}

}  // namespace kvplug::ort
