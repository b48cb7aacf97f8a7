#pragma once

#include "ort/ops.h"

namespace kvplug::ort {

// One node of a graph. Runs may share it, so it does not change after its creation.
struct Node {
  Node(const OpSchema& schema, const KernelInfo* info) : schema(schema), attributes(schema, info) {}
  virtual ~Node() = default;
  virtual void run(const Call& call) const = 0;

  const OpSchema& schema;
  const Attributes attributes;
};

struct OpVersion {
  OpSchema schema;
  Compute on_cpu;
};

// All the versions of an op, as ONNX Runtime sees them. Everything but `provider` comes from the schemas.
//
// ONNX Runtime keeps one schema for each name in a custom domain, and gives every node the same kernel, whatever the
// model's opset is. So it is shown the latest signature, which includes the earlier ones, and a node selects its
// version with the attribute plugin_version, as it does in TensorRT.
struct Op : CustomOp {
  explicit Op(std::vector<OpVersion> versions);
  virtual ~Op() = default;
  virtual Node* create_node(const OpVersion& version, const KernelInfo* info) const = 0;

  const std::vector<OpVersion> versions;  // oldest first
};

}  // namespace kvplug::ort
