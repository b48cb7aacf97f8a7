#pragma once

#include "ort/custom_op.h"

namespace kvplug::ort {

// Any op on the CUDA provider. What to launch is the planner's business.
struct CudaOp : Op {
  explicit CudaOp(OpSchema schema);
  Node* create_node(const KernelInfo* info) const override;
};

}  // namespace kvplug::ort
