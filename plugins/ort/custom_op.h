#pragma once

#include "ort/call.h"

namespace kvplug::ort {

// One node of a graph. Runs may share it, so it does not change after its creation.
struct Node {
  Node(const OpSchema& schema, const KernelInfo* info) : schema(schema), attributes(schema, info) {}
  virtual ~Node() = default;
  virtual void run(const Call& call) const = 0;

  const OpSchema& schema;
  const Attributes attributes;
};

// An op as ONNX Runtime sees it. Every answer but `provider` comes from the schema.
struct Op : CustomOp {
  explicit Op(OpSchema schema);
  virtual ~Op() = default;
  virtual Node* create_node(const KernelInfo* info) const = 0;

  const OpSchema schema;
};

}  // namespace kvplug::ort
