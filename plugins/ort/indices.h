// Checks of index values, by the rules of py_plugins/kvplug/ops/indices.py.
#pragma once

#include "cpu/views.h"

namespace kvplug::ort {

void check_slots(const int32_t* slot_mapping, int64_t tokens, int64_t capacity);

void check_bounds(const cpu::Sequences& sequences, int64_t tokens);

// Checks each length, and the table entries that the sequence's queries will use.
void check_sequences(const cpu::Sequences& sequences, int64_t num_blocks, int64_t block_size, bool causal,
                     int64_t window);

}  // namespace kvplug::ort
