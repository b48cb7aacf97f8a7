#pragma once

#include "ort/custom_op.h"

namespace kvplug::ort {

// Any op on the CUDA provider. The planner callback decides what to launch.
struct CudaOp : Op {
  explicit CudaOp(std::vector<OpVersion> versions);
  Node* create_node(const OpVersion& version, const KernelInfo* info) const override;
};

}  // namespace kvplug::ort
