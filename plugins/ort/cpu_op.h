#pragma once

#include "ort/custom_op.h"

namespace kvplug::ort {

// How many nodes ONNX Runtime has placed on the CPU, in sessions made by this thread.
inline thread_local uint32_t cpu_nodes = 0;

// Runs on the session's intra-op thread pool.
cpu::Executor executor_for(const Call& call, const cpu::Kernels& kernels);

struct CpuOp : Op {
  explicit CpuOp(std::vector<OpVersion> versions);
  Node* create_node(const OpVersion& version, const KernelInfo* info) const override;
};

}  // namespace kvplug::ort
