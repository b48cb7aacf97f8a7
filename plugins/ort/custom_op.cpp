#include "ort/custom_op.h"

#include "ort/inference.h"

namespace kvplug::ort {
namespace {

const OpSchema& schema_of(const CustomOp* op) { return static_cast<const Op*>(op)->schema; }

}  // namespace

Op::Op(OpSchema schema) : CustomOp{}, schema(std::move(schema)) {
  version = kCustomOpVersion;
  name = [](const CustomOp* op) { return schema_of(op).name.c_str(); };
  first_opset = [](const CustomOp*) { return 1; };
  last_opset = [](const CustomOp*) { return 1; };

  // Inputs of any type get through, because Call's refusal says more than ONNX Runtime's would.
  input_count = [](const CustomOp* op) { return schema_of(op).inputs.size(); };
  input_type = [](const CustomOp*, size_t) { return kAnyType; };
  input_is_optional = [](const CustomOp* op, size_t i) { return int(!schema_of(op).inputs[i].required); };
  input_memory = [](const CustomOp*, size_t) { return 0; };

  // ONNX Runtime 1.20 refuses an output of any type unless it is optional.
  output_count = [](const CustomOp* op) { return schema_of(op).outputs.size(); };
  output_type = [](const CustomOp*, size_t) { return kAnyType; };
  output_is_optional = [](const CustomOp*, size_t) { return 1; };
  infer_outputs = [](const CustomOp* op, InferContext* context) -> Status* {
    succeeded(guarded(schema_of(op).name, [&] { ort::infer_outputs(schema_of(op), context); }));
    return nullptr;
  };

  create_kernel = [](const CustomOp* op, const void*, const KernelInfo* info, void** node) {
    return guarded(schema_of(op).name, [&] { *node = static_cast<const Op*>(op)->create_node(info); });
  };
  compute = [](void* data, KernelContext* context) {
    const Node& node = *static_cast<const Node*>(data);
    return guarded(node.schema.name, [&] { node.run(Call(node.schema, node.attributes, context)); });
  };
  destroy_kernel = [](void* node) { delete static_cast<Node*>(node); };
}

}  // namespace kvplug::ort
