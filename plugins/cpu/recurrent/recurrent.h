// CausalConv1d and GatedLinearAttention. Each updates its pool in place, at slots that the caller has checked.
#pragma once

#include "cpu/executor.h"

namespace kvplug::cpu::recurrent {

void convolve(const Executor& executor, const Convolution& convolution);
void attend(const Executor& executor, const LinearAttention& attention);

}  // namespace kvplug::cpu::recurrent
