#include "ort/indices.h"

#include <algorithm>
#include <map>

#include "ort/errors.h"

namespace kvplug::ort {
namespace {

void check_bounds(const Call& call, const char* name, const char* dim) {
  const int32_t* bounds = call.input(name).as<int32_t>();
  const int64_t batch = call.size("batch"), rows = call.size(dim);
  if (bounds[0] != 0) refuse(name, "[0] is ", bounds[0], ", but must be 0.");
  for (int64_t b = 1; b <= batch; ++b) {
    if (bounds[b] < bounds[b - 1] || bounds[b] > rows) {
      refuse(name, "[", b, "] is ", bounds[b], ", but must be from ", bounds[b - 1], " (the bound before it) to ", rows,
             " (the step's ", dim, ").");
    }
  }
}

class BlockTable {
 public:
  BlockTable(const Call& call, const cpu::Sequences& sequences)
      : sequences_(sequences),
        num_blocks_(call.size("num_blocks")),
        block_size_(call.size("block_size")),
        window_(call.attributes.integer("window")) {}

  int64_t capacity() const { return sequences_.table_width * block_size_; }

  // The entries that the queries of sequence b will use.
  void check_used(int64_t b) const {
    const int64_t count = sequences_.queries(b), length = sequences_.keys(b), offset = sequences_.offset(b);
    if (!count || !length) return;
    const int64_t first = window_ ? std::max<int64_t>(0, length - count - window_ + 1) : 0;
    for (int64_t page = (offset + first) / block_size_; page * block_size_ < offset + length; ++page) {
      const int32_t block = sequences_.blocks(b)[page];
      if (block < 0 || block >= num_blocks_) {
        refuse("block_table[", b, ", ", page, "] is ", block, ", but the cache has ", num_blocks_, " blocks.");
      }
    }
  }

 private:
  const cpu::Sequences& sequences_;
  const int64_t num_blocks_, block_size_, window_;
};

}  // namespace

void check_slots(const int32_t* slot_mapping, int64_t tokens, int64_t capacity, const char* name, const char* holder) {
  std::vector<int32_t> written;
  written.reserve(tokens);
  for (int64_t token = 0; token < tokens; ++token) {
    const int32_t slot = slot_mapping[token];
    if (slot >= capacity) {
      refuse(name, "[", token, "] is ", slot, ", but the ", holder, " has ", capacity, " slots.");
    }
    if (slot >= 0) written.push_back(slot);
  }
  std::sort(written.begin(), written.end());
  if (const auto twice = std::adjacent_find(written.begin(), written.end()); twice != written.end()) {
    refuse(name, " holds slot ", *twice, " twice, but each token needs a slot of its own.");
  }
}

void check_state_slots(const Call& call, const cpu::recurrent::Slots& slots) {
  const int64_t tokens = call.size("tokens");
  const int64_t num_slots = call.size("num_slots");
  const int32_t* bounds = slots.cu_seqlens_q;
  check_bounds(call, "cu_seqlens_q", "tokens");
  check_slots(slots.mapping, tokens, num_slots, "state_slot_mapping", "pool");
  std::map<int32_t, int64_t> writers;
  for (int64_t token = 0; token < tokens; ++token) {
    const int32_t slot = slots.mapping[token];
    if (slot < 0) continue;
    if (token >= bounds[slots.batch]) {
      refuse("state_slot_mapping[", token, "] is ", slot, ", but must be negative: that row is padding.");
    }
    writers[slot] = token;
  }
  for (int64_t b = 0; b < slots.batch; ++b) {
    if (bounds[b] == bounds[b + 1]) continue;
    const int32_t slot = slots.initial[b];
    if (slot >= num_slots) {
      refuse("initial_state_slots[", b, "] is ", slot, ", but the pool has ", num_slots, " slots.");
    }
    const auto writer = writers.find(slot);
    if (writer != writers.end() && (writer->second < bounds[b] || writer->second >= bounds[b + 1])) {
      refuse("state_slot_mapping[", writer->second, "] is ", slot, ", but sequence ", b,
             " reads that slot, so no other sequence may write it.");
    }
  }
}

void check_paged_step(const Call& call, const cpu::Sequences& sequences) {
  check_bounds(call, "cu_seqlens_q", "tokens");
  const BlockTable table(call, sequences);
  const bool causal = call.attributes.integer("causal");
  for (int64_t b = 0; b < sequences.batch; ++b) {
    const int64_t length = sequences.keys(b), count = sequences.queries(b);
    if (length < 0 || length > table.capacity()) {
      refuse("seq_lens[", b, "] is ", length, ", but must be from 0 to ", table.capacity(),
             ", all that block_table holds.");
    }
    if (causal && count > length) {
      refuse("seq_lens[", b, "] is ", length, ", but must count the ", count,
             " tokens that cu_seqlens_q gives the sequence.");
    }
    table.check_used(b);
  }
}

void check_packed_step(const Call& call, const cpu::Sequences& sequences) {
  check_bounds(call, "cu_seqlens_q", "tokens");
  check_bounds(call, "cu_seqlens_k", "keys");
  const BlockTable table(call, sequences);
  for (int64_t b = 0; b < sequences.batch; ++b) {
    const int64_t length = sequences.keys(b), offset = sequences.offset(b), capacity = table.capacity();
    if (length > capacity)
      refuse("cu_seqlens_k gives sequence ", b, " ", length, " keys, but block_table holds ", capacity, ".");
    if (offset < 0 || offset > capacity - length) {
      refuse("cache_offsets[", b, "] is ", offset, ", but must be from 0 to ", capacity - length, ": the sequence has ",
             length, " keys, and block_table holds ", capacity, ".");
    }
    table.check_used(b);
  }
}

}  // namespace kvplug::ort
