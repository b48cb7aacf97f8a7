#pragma once

#include "ort/custom_op.h"
#include "ort/ops.h"

namespace kvplug::ort {

// How many nodes ONNX Runtime has placed on the CPU, in sessions made by this thread.
inline thread_local uint32_t cpu_nodes = 0;

class CpuOp : public Op {
 public:
  CpuOp(OpSchema schema, Compute body);
  Node* create_node(const KernelInfo* info) const override;

 private:
  const Compute body_;
};

}  // namespace kvplug::ort
