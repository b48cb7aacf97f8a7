// Each op's step from a checked call to the CPU code.
#pragma once

#include "cpu/runner.h"
#include "ort/call.h"

namespace kvplug::ort {

using Compute = void (*)(const Call&, const cpu::Runner&);

void reshape_and_cache(const Call& call, const cpu::Runner& runner);
void xqa_attention(const Call& call, const cpu::Runner& runner);
void mla_prefill(const Call& call, const cpu::Runner& runner);
void mla_decode(const Call& call, const cpu::Runner& runner);
void merge_attention(const Call& call, const cpu::Runner& runner);

}  // namespace kvplug::ort
