// The recurrent ops' entry points on the CPU.
#pragma once

#include "ort/ops.h"

namespace kvplug::ort {

void causal_conv1d(const Call& call, const cpu::Executor& executor);
void gated_linear_attention(const Call& call, const cpu::Executor& executor);

}  // namespace kvplug::ort
