// What the schedule kernel passes to an attention kernel.
//
// A row is one query token and one head of a KV head's group. A sequence's rows are divided into tiles, and a tile's
// keys into splits (split-K). One split of one tile is a work item, which one block computes for each KV head.
#pragma once

#include "team.cuh"

// What the host knows of a step.
struct Step {
  int tokens, batch, kv_heads, group;
  int table_width, num_blocks, block_size;
  int causal, window, tree_words;
};

constexpr int kMergedTogether = 16;  // splits, by one block

enum class Kind : int { kUnused, kSequence, kPadding, kBadIndex };

struct alignas(16) WorkItem {
  Kind kind;
  int sequence, first_token, count, length;
  int row_tile;
  short split, splits;
  int first_partial;  // the place of the result of the tile's first split, if it has several

  // Reads an item in two 16-byte loads. The compiler would use four.
  static INLINE WorkItem load(const WorkItem* from) {
    const uint4 words[] = {reinterpret_cast<const uint4*>(from)[0], reinterpret_cast<const uint4*>(from)[1]};
    WorkItem item;
    memcpy(&item, words, sizeof item);
    return item;
  }
};

// The schedule kernel sets them all. Where layers share a schedule, prepare_layer.cu gives each a fresh copy.
struct Counters {
  u32 work;   // items times KV heads
  u32 taken;  // of the work past the first wave
  u32 has_splits;

  INLINE u32* semaphores() { return reinterpret_cast<u32*>(this + 1); }
};

// Returns a persistent block's next piece of work, or 0 if none is left. Its first piece has the block's own index, and
// the others come from an atomic counter. The whole team calls this, and `fetched_work` is in shared memory.
template <class Team = WholeBlock>
INLINE u32 fetch_work(Counters* counters, u32& fetched_work) {
  Team::sync();
  if (Team::thread() == 0) {
    const u32 work = counters->work;
    const u32 next = work > gridDim.x ? gridDim.x + atomicAdd(&counters->taken, 1) : work;
    fetched_work = next < work ? next : 0;
  }
  Team::sync();
  return fetched_work;
}

// Takes all items for a few KV heads before any for the next few, so that the keys and values in use fit in L2.
INLINE u32 in_head_groups(u32 work, u32 all_work, u32 kv_heads, u32 together) {
  if (work >= all_work) return work;
  const u32 each_group = all_work / kv_heads * together, within = work % each_group;
  return within / together * kv_heads + work / each_group * together + within % together;
}

template <class T>
__host__ INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
