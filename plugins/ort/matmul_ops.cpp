// From a checked call of an op that multiplies by packed matrices to the code in plugins/cpu/matmul.
#include "ort/matmul_ops.h"

#include <cmath>
#include <cstring>

#include "cpu/decoder_layer.h"
#include "ort/cache_copy.h"
#include "ort/cpu_op.h"
#include "ort/indices.h"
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
const float* vector_input(const Call& call, const char* name, int64_t size) {
  const Tensor& found = call.input(name);
  if (!found.shape[0]) return nullptr;
  check_size(name, found.shape[0], size);
  return found.as<float>();
}

matmul::Norm norm_of(const Call& call, const char* weight = "norm_weight", const char* epsilon = "epsilon") {
  return {vector_input(call, weight, call.size("inputs")), call.attributes.floats(epsilon)[0]};
}

float* output_of(const Call& call) { return static_cast<float*>(call.output("output")); }

cpu::Pipeline pipeline_for(const Call& call, const cpu::Executor& executor) {
  return {executor, call.attributes.integer("threads")};
}

// Returns an input's indices into `size` rows. As in Gather, a negative one counts from the end.
std::vector<int64_t> read_indices(const Call& call, const char* name, int64_t size, const char* of) {
  const Tensor& given = call.input(name);
  std::vector<int64_t> indices(given.as<int64_t>(), given.as<int64_t>() + given.shape[0]);
  for (int64_t& index : indices) {
    if (index < -size || index >= size) refuse(name, " holds ", index, ", but ", of, " has ", size, " rows.");
    if (index < 0) index += size;
  }
  return indices;
}

// The product of the op's rows, whose results have `width` values.
matmul::Linear read_linear(const Call& call, Matrices matrices, int64_t width, float* output) {
  int64_t outputs = 0;
  for (const matmul::Matrix& matrix : matrices) {
    check_size("inputs", call.size("inputs"), matrix.inputs());
    outputs += matrix.outputs();
  }
  check_size("outputs", width, outputs);
  return {
      .rows = call.input("rows").as<float>(),
      .count = call.size("tokens"),
      .norm = norm_of(call),
      .matrices = matrices,
      .bias = vector_input(call, "bias", width),
      .residual = optional_input(call, "residual"),
      .output = output,
  };
}

matmul::Rotation read_rotation(const Call& call, int64_t heads, int64_t width) {
  const int64_t half = call.size("half_size");
  if (heads * half > width / 2) refuse("the rotated heads are wider than the output.");
  return {call.input("cos").as<float>(), call.input("sin").as<float>(), heads, half};
}

matmul::GatedMlp read_mlp(const Call& call, Matrices matrices, const float* rows, int64_t count, matmul::Norm norm,
                          const float* residual, float* output) {
  check_size("the number of matrices", std::ssize(matrices), 3);
  for (const matmul::Matrix& matrix : matrices.first(2))
    check_matrix(matrix, call.size("inputs"), matrices[2].inputs());
  check_size("outputs", call.attributes.integer("outputs"), matrices[2].outputs());
  const auto activation = matmul::Activation(call.attributes.integer("activation"));
  return {rows, count, norm, matrices.first<3>(), activation, residual, output};
}

void linear(const Call& call, const cpu::Executor& executor, Matrices matrices) {
  cpu::Pipeline pipeline = pipeline_for(call, executor);
  matmul::add_stages(pipeline, read_linear(call, matrices, call.size("outputs"), output_of(call)));
  pipeline.run();
}

void rotary_linear(const Call& call, const cpu::Executor& executor, Matrices matrices) {
  const int64_t width = call.size("outputs");
  const matmul::Rotation rotation = read_rotation(call, call.attributes.integer("rotated_heads"), width);
  float* output = output_of(call);
  cpu::Pipeline pipeline = pipeline_for(call, executor);
  matmul::add_stages(pipeline, read_linear(call, matrices, width, output));
  pipeline.add(matmul::for_rows(call.size("tokens"), [&](int64_t first, int64_t end) {
    matmul::rotate_rows(executor.kernels, rotation, output, width, first, end);
  }));
  pipeline.run();
}

void gated_mlp(const Call& call, const cpu::Executor& executor, Matrices matrices) {
  const float *rows = call.input("rows").as<float>(), *residual = optional_input(call, "residual");
  cpu::Pipeline pipeline = pipeline_for(call, executor);
  matmul::add_stages(pipeline,
                     read_mlp(call, matrices, rows, call.size("tokens"), norm_of(call), residual, output_of(call)));
  pipeline.run();
}

// Returns the cache in the output's buffer, into which it is copied unless that is its own.
cpu::Cache writable_cache(const Call& call, const char* name, const char* scales, void* output) {
  cpu::Cache cache = call.cache(name, scales);
  if (const int64_t bytes = call.input(name).bytes(); output != cache.data && bytes) {
    note_cache_copy(call);
    std::memmove(output, cache.data, bytes);
  }
  cache.data = output;
  return cache;
}

// Checks and reads the attention of a DecoderLayer. The caller adds the keys and values.
cpu::Attention read_attention(const Call& call, const float* qkv, int64_t width, float* output) {
  const cpu::Sequences sequences{
      .batch = call.size("batch"),
      .table_width = call.size("table_width"),
      .block_table = call.input("block_table").as<int32_t>(),
      .cu_seqlens_q = call.input("cu_seqlens_q").as<int32_t>(),
      .seq_lens = call.input("seq_lens").as<int32_t>(),
      .cu_seqlens_k = nullptr,
      .cache_offsets = nullptr,
  };
  check_paged_step(call, sequences);
  const Attributes& attributes = call.attributes;
  const int64_t size = call.size("key_size");
  const Tensor* tree_mask = call.find("tree_mask");
  return {
      .query = {qkv, ElementType::float32, width, size},
      .tokens = call.size("tokens"),
      .heads = attributes.integer("num_heads"),
      .kv_heads = call.size("kv_heads"),
      .sequences = sequences,
      .causal = true,
      .window = attributes.integer("window"),
      .tree_mask = tree_mask ? tree_mask->as<int32_t>() : nullptr,
      .tree_words = tree_mask ? call.size("words") : 0,
      .scale = attributes.length("scale") ? attributes.floats("scale")[0] : float(1 / std::sqrt(double(size))),
      .softcap = attributes.floats("softcap")[0],
      .sinks = attributes.length("sinks") ? attributes.floats("sinks").data() : nullptr,
      .output_type = ElementType::float32,
      .output = output,
      .lse = nullptr,
  };
}

// `matrices` are Q, K, V and the output projection.
void check_heads(const Call& call, Matrices matrices) {
  const int64_t heads = call.attributes.integer("num_heads"), kv_heads = call.size("kv_heads");
  const int64_t inputs = call.size("inputs"), key_size = call.size("key_size"), value_size = call.size("value_size");
  if (heads % kv_heads) refuse("there are ", heads, " heads, which is not a multiple of ", kv_heads, " KV heads.");
  if (const int64_t sinks = call.attributes.length("sinks")) check_size("the number of sinks", sinks, heads);
  check_size("key_size", key_size, 2 * call.size("half_size"));
  check_size("outputs", call.attributes.integer("outputs"), inputs);
  check_matrix(matrices[0], inputs, heads * key_size);
  check_matrix(matrices[1], inputs, kv_heads * key_size);
  check_matrix(matrices[2], inputs, kv_heads * value_size);
  check_matrix(matrices[3], heads * value_size, inputs);
}

// Makes the rest of a layer after attention take only these tokens. `needed` has them in ascending order.
void select_tokens(cpu::DecoderLayer& layer, std::span<const int64_t> tokens, std::span<const int64_t> needed) {
  thread_local cpu::AlignedBuffer scratch;
  const matmul::Matrix& matrix = layer.projection.matrices[0];
  const int64_t count = std::ssize(tokens);
  float* attended = scratch.reserve(count * (matrix.inputs() + matrix.outputs()));
  float* residual = attended + count * matrix.inputs();
  layer.attention.needed = needed;
  layer.selection = {tokens, attended, residual};
  layer.projection.rows = attended;
  layer.projection.count = count;
  layer.projection.residual = residual;
}

// Checks and reads a layer up to its projection.
cpu::DecoderLayer read_layer(const Call& call, Matrices matrices) {
  check_size("the number of matrices", std::ssize(matrices), matrices.size() > 4 ? 7 : 4);
  check_heads(call, matrices);
  const int64_t tokens = call.size("tokens");
  const int64_t width = matrices[0].outputs() + matrices[1].outputs() + matrices[2].outputs();
  const int32_t* slots = call.input("slot_mapping").as<int32_t>();
  check_slots(slots, tokens, call.size("num_blocks") * call.size("block_size"));

  // All layers reuse it, so it is still in the CPU's caches.
  thread_local cpu::AlignedBuffer scratch;
  float* qkv = scratch.reserve(tokens * (width + matrices[3].inputs()));
  float *attended = qkv + tokens * width, *output = output_of(call);
  void *keys = call.output("key_cache_out"), *values = call.output("value_cache_out");
  const cpu::Attention attention = read_attention(call, qkv, width, attended);
  cpu::DecoderLayer layer{
      .qkv = read_linear(call, matrices.first(3), width, qkv),
      .rotation = read_rotation(call, attention.heads + attention.kv_heads, width),
      .key_cache = writable_cache(call, "key_cache", "k_scales", keys),
      .value_cache = writable_cache(call, "value_cache", "v_scales", values),
      .slots = slots,
      .attention = attention,
      .selection = {},
      .projection = {attended, tokens, {}, matrices.subspan(3, 1), nullptr, call.input("rows").as<float>(), output},
      .mlp = {},
  };
  layer.attention.keys = layer.key_cache.slice(0, layer.key_cache.size);
  layer.attention.values = layer.value_cache.slice(0, layer.value_cache.size);
  layer.attention.may_round = std::ranges::all_of(matrices.first(3), &matmul::Matrix::takes_int8);
  return layer;
}

// Adds the MLP, if the layer has one, and runs the layer.
void finish_layer(const Call& call, const cpu::Executor& executor, Matrices matrices, cpu::DecoderLayer& layer) {
  if (matrices.size() > 4) {
    const matmul::Norm norm = norm_of(call, "mlp_norm_weight", "mlp_epsilon");
    float* hidden = layer.projection.output;
    layer.mlp = read_mlp(call, matrices.last(3), hidden, layer.projection.count, norm, hidden, hidden);
  }
  cpu::Pipeline pipeline = pipeline_for(call, executor);
  cpu::run_layer(pipeline, layer);
}

void decoder_layer(const Call& call, const cpu::Executor& executor, Matrices matrices) {
  cpu::DecoderLayer layer = read_layer(call, matrices);
  finish_layer(call, executor, matrices, layer);
}

void last_decoder_layer(const Call& call, const cpu::Executor& executor, Matrices matrices) {
  const std::vector<int64_t> kept = read_indices(call, "logit_rows", call.size("tokens"), "the step");
  std::vector<int64_t> needed = kept;
  std::ranges::sort(needed);
  cpu::DecoderLayer layer = read_layer(call, matrices);
  select_tokens(layer, kept, needed);
  finish_layer(call, executor, matrices, layer);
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
  matmul::run_routed(executor, call.attributes.integer("threads"), routed);
}

void embedding(const Call& call, const cpu::Executor& executor, Matrices matrices) {
  check_size("outputs", call.size("outputs"), matrices[0].inputs());
  const std::vector<int64_t> ids = read_indices(call, "ids", matrices[0].outputs(), "the table");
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
      new MatmulOp(schemas::Linear_v1(), linear),
      new MatmulOp(schemas::RotaryLinear_v1(), rotary_linear),
      new MatmulOp(schemas::GatedMLP_v1(), gated_mlp),
      new MatmulOp(schemas::RoutedLinear_v1(), routed_linear),
      new MatmulOp(schemas::Embedding_v1(), embedding),
      new MatmulOp(schemas::DecoderLayer_v1(), decoder_layer),
      new MatmulOp(schemas::LastDecoderLayer_v1(), last_decoder_layer),
  };
}

}  // namespace kvplug::ort
