// A sequence's tokens and state slots, checked on the device. Both recurrent ops give each sequence blocks of its own,
// and have one more set of blocks for the padding.
#pragma once

#include "elements.cuh"

// The layout matches plans/recurrent.py.
struct StateStep {
  int tokens, batch, num_slots;
};

struct StateIndices {
  const int* initial_slots;
  const int* slot_mapping;
  const int* cu_seqlens_q;
};

struct Sequence {
  int begin = 0, end = 0;
  int initial_slot = -1;    // negative if there is nothing to read
  float initial_value = 0;  // of every element of the state, if nothing is read. NaN marks a bad slot.
  bool is_filler = false;   // whether the rows belong to no sequence, and all get `initial_value`

  // The whole warp calls this. The sequence with the first bad bound takes all the rows that are left, and fills them
  // with NaN, so that no two sequences share a row.
  INLINE Sequence(const StateIndices& indices, const StateStep& step, int b) {
    const int* bounds = indices.cu_seqlens_q;
    const auto is_bad = [&](int i) { return bounds[i] < bounds[i - 1] || bounds[i] > step.tokens; };
    const bool is_padding = b == step.batch;
    const int slot = is_padding ? -1 : indices.initial_slots[b];
    const bool starts_badly = bounds[0] != 0;
    bool follows_bad_bound = starts_badly && b > 0;
    for (int i = 1 + lane_index(); i <= b; i += 32) follows_bad_bound |= is_bad(i);
    if (__any_sync(kAllLanes, follows_bad_bound)) return;

    const bool has_bad_bound = starts_badly || (!is_padding && is_bad(b + 1));
    is_filler = is_padding || has_bad_bound;
    begin = starts_badly ? 0 : bounds[b];
    end = is_filler ? step.tokens : bounds[b + 1];
    if (slot < step.num_slots) initial_slot = slot;
    if (has_bad_bound || slot >= step.num_slots) initial_value = not_a_number();
  }

  INLINE int length() const { return end - begin; }
};

// Returns the slot that gets the state after a token, or -1 if there is none or it is past the pool.
INLINE int written_slot(const StateIndices& indices, const StateStep& step, int token) {
  const int slot = indices.slot_mapping[token];
  return slot < step.num_slots ? max(slot, -1) : -1;
}
