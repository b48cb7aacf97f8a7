#include "ort/indices.h"

#include <algorithm>

#include "ort/errors.h"

namespace kvplug::ort {

void check_slots(const int32_t* slot_mapping, int64_t tokens, int64_t capacity) {
  std::vector<int32_t> written;
  written.reserve(tokens);
  for (int64_t token = 0; token < tokens; ++token) {
    const int32_t slot = slot_mapping[token];
    if (slot >= capacity) refuse("slot_mapping[", token, "] is ", slot, ", but the cache has ", capacity, " slots.");
    if (slot >= 0) written.push_back(slot);
  }
  std::sort(written.begin(), written.end());
  if (const auto twice = std::adjacent_find(written.begin(), written.end()); twice != written.end()) {
    refuse("slot_mapping holds slot ", *twice, " twice, but each token needs a slot of its own.");
  }
}

void check_bounds(const cpu::Sequences& sequences, int64_t tokens) {
  const int32_t* bounds = sequences.cu_seqlens_q;
  if (bounds[0] != 0) refuse("cu_seqlens_q[0] is ", bounds[0], ", but must be 0.");
  for (int64_t b = 1; b <= sequences.batch; ++b) {
    if (bounds[b] < bounds[b - 1] || bounds[b] > tokens) {
      refuse("cu_seqlens_q[", b, "] is ", bounds[b], ", but must be from ", bounds[b - 1], " (the bound before it) to ",
             tokens, " (the step's tokens).");
    }
  }
}

void check_sequences(const cpu::Sequences& sequences, int64_t num_blocks, int64_t block_size, bool causal,
                     int64_t window) {
  const int64_t room = sequences.table_width * block_size;
  for (int64_t b = 0; b < sequences.batch; ++b) {
    const int64_t length = sequences.seq_lens[b], count = sequences.queries(b);
    if (length < 0 || length > room) {
      refuse("seq_lens[", b, "] is ", length, ", but must be from 0 to ", room, ", all that block_table holds.");
    }
    if (causal && count > length) {
      refuse("seq_lens[", b, "] is ", length, ", but must count the ", count,
             " tokens that cu_seqlens_q gives the sequence.");
    }
    if (!count) continue;
    const int64_t first = window ? std::max<int64_t>(0, length - count - window + 1) : 0;
    for (int64_t page = first / block_size; page * block_size < length; ++page) {
      const int32_t block = sequences.blocks(b)[page];
      if (block < 0 || block >= num_blocks) {
        refuse("block_table[", b, ", ", page, "] is ", block, ", but the cache has ", num_blocks, " blocks.");
      }
    }
  }
}

}  // namespace kvplug::ort
