// What the schedule kernel hands to an attention kernel.
//
// A row is one query token and one head of a KV head's group. A sequence's rows are cut into tiles, and a tile's keys
// into splits. One split of one tile is a work item, which one block takes for each KV head.
#pragma once

#include "ptx.cuh"

// What the host knows of a step.
struct Step {
  int tokens, batch, kv_heads, group;
  int table_width, num_blocks, block_size;
  int causal, window, tree_words;
};

enum class Kind : int { kUnused, kSequence, kPadding, kBadIndex };

// Items of split tiles come first in the list, so an item's index is also that of its partial result.
struct alignas(16) WorkItem {
  Kind kind;
  int sequence, first_token, count, length;
  int row_tile, split, splits;
};

template <class T>
__host__ INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
