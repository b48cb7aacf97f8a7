// Checks of index values, by the rules of py_plugins/kvplug/ops/indices.py.
#pragma once

#include "ort/call.h"

namespace kvplug::ort {

void check_slots(const int32_t* slot_mapping, int64_t tokens, int64_t capacity, const char* name = "slot_mapping",
                 const char* holder = "cache");

// For the recurrent ops.
void check_state_slots(const Call& call, const cpu::recurrent::Slots& slots);

// For the ops whose keys are each sequence's first `seq_lens` positions.
void check_paged_step(const Call& call, const cpu::Sequences& sequences);

// For MLAPrefill, whose keys are packed, and lie in the cache from `cache_offsets` on.
void check_packed_step(const Call& call, const cpu::Sequences& sequences);

}  // namespace kvplug::ort
