// Each op's entry point on the CPU: from a checked call to the code in plugins/cpu.
#pragma once

#include "cpu/executor.h"
#include "ort/call.h"

namespace kvplug::ort {

using Compute = void (*)(const Call&, const cpu::Executor&);

void reshape_and_cache(const Call& call, const cpu::Executor& executor);
void xqa_attention(const Call& call, const cpu::Executor& executor);
void mla_prefill(const Call& call, const cpu::Executor& executor);
void mla_decode(const Call& call, const cpu::Executor& executor);
void merge_attention(const Call& call, const cpu::Executor& executor);

}  // namespace kvplug::ort
