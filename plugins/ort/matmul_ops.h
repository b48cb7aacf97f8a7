#pragma once

#include "ort/custom_op.h"

namespace kvplug::ort {

// Returns the ops of py_plugins/kvplug/ops/cpu.
std::vector<const Op*> create_matmul_ops();

}  // namespace kvplug::ort
