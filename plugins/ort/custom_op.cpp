#include "ort/custom_op.h"

#include "ort/inference.h"
#include "ort/schemas.gen.h"

namespace kvplug::ort {
namespace {

constexpr const char* kVersionAttribute = "plugin_version";

const std::vector<OpVersion>& versions_of(const CustomOp* op) { return static_cast<const Op*>(op)->versions; }

const OpSchema& latest(const CustomOp* op) { return versions_of(op).back().schema; }

// Both return a node's plugin_version, or an empty string if it has none.
std::string named_version(const KernelInfo* info) {
  size_t bytes;
  if (!succeeded(KernelInfoGetAttribute_string(info, kVersionAttribute, nullptr, &bytes))) return "";
  std::string value(bytes, '\0');
  expect(KernelInfoGetAttribute_string(info, kVersionAttribute, value.data(), &bytes));
  return value.c_str();
}

std::string named_version(const InferContext* context) {
  const OpAttribute* attribute = nullptr;
  if (!succeeded(ShapeInferContext_GetAttribute(context, kVersionAttribute, &attribute)) || !attribute) return "";
  char value[32] = {};  // only some releases of ONNX Runtime write the final 0
  size_t bytes;
  return succeeded(ReadOpAttr(attribute, kStringAttribute, value, sizeof value - 1, &bytes)) ? value : "";
}

const OpVersion& find_version(const CustomOp* op, const std::string& named) {
  const std::string wanted = named.empty() ? "1" : named;
  const auto number = [](const OpVersion& version) { return std::to_string(version.schema.since_version); };
  for (const OpVersion& version : versions_of(op)) {
    if (number(version) == wanted) return version;
  }
  refuse(kVersionAttribute, " is '", wanted, "', but this release has version ", join(versions_of(op), " or ", number),
         ". A model from a later release needs a later kvplug.");
}

}  // namespace

Op::Op(std::vector<OpVersion> versions) : CustomOp{}, versions(std::move(versions)) {
  version = kCustomOpVersion;
  name = [](const CustomOp* op) { return latest(op).name.c_str(); };
  first_opset = [](const CustomOp* op) { return versions_of(op).front().schema.since_version; };
  last_opset = [](const CustomOp*) { return schemas::kOpset; };

  // Accept inputs of any type, because Call's error message says more than ONNX Runtime's would.
  input_count = [](const CustomOp* op) { return latest(op).inputs.size(); };
  input_type = [](const CustomOp*, size_t) { return kAnyType; };
  input_is_optional = [](const CustomOp* op, size_t i) { return int(!latest(op).inputs[i].required); };
  input_memory = [](const CustomOp*, size_t) { return 0; };

  // ONNX Runtime 1.20 refuses an output of any type unless it is optional.
  output_count = [](const CustomOp* op) { return latest(op).outputs.size(); };
  output_type = [](const CustomOp*, size_t) { return kAnyType; };
  output_is_optional = [](const CustomOp*, size_t) { return 1; };
  infer_outputs = [](const CustomOp* op, InferContext* context) -> Status* {
    const auto infer = [&] { ort::infer_outputs(find_version(op, named_version(context)).schema, context); };
    succeeded(guarded(latest(op).name, infer));
    return nullptr;
  };

  create_kernel = [](const CustomOp* op, const void*, const KernelInfo* info, void** node) {
    return guarded(latest(op).name, [&] {
      *node = static_cast<const Op*>(op)->create_node(find_version(op, named_version(info)), info);
    });
  };
  compute = [](void* data, KernelContext* context) {
    const Node& node = *static_cast<const Node*>(data);
    return guarded(node.schema.name, [&] { node.run(Call(node.schema, node.attributes, context)); });
  };
  destroy_kernel = [](void* node) { delete static_cast<Node*>(node); };
}

}  // namespace kvplug::ort
