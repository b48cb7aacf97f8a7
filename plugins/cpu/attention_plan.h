// Divides a step's attention into tasks for threads. How a sequence is divided depends on that sequence alone, so its
// result is the same bit for bit with any batch and any number of threads.
#pragma once

#include <vector>

#include "cpu/visibility.h"

namespace kvplug::cpu {

// Query rows that are computed together. Row r of a KV head is token r / group, and head r % group of its group.
struct RowBlock {
  const PassKernel* kernel;
  int64_t sequence, first_head, first_row;
  int heads, rows;
  int64_t begin, end;          // the keys that any of them sees
  int64_t splits, split_keys;  // with no key there is no split, and one task writes the zeros
};

struct Task {
  int64_t block, split;
  int64_t cost;
};

struct AttentionPlan {
  std::vector<RowBlock> blocks;
  std::vector<Task> tasks;
};

// The tasks make `shares` equal runs, in the order of their tokens. Each run has its longest first, so that threads
// finish together.
AttentionPlan plan_attention(const Attention& attention, const Visibility& visibility, const Kernels& kernels,
                             int64_t shares);

}  // namespace kvplug::cpu
