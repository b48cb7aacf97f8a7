// From a sequence's positions to rows of the cache.
#pragma once

#include "attention/tile.cuh"

// Looking up and using are two steps, so that the table's load can be in flight during other work.
struct PagedKey {
  u32 block, row;

  // Negative if the key is not the tile's, or its block is not in the cache.
  INLINE int slot(const Step& step) const { return block < step.num_blocks ? int(block * step.block_size + row) : -1; }
};

struct Pages {
  const int* table;

  INLINE Pages(const int* block_table, const Step& step, const Tile& tile)
      : table(block_table + i64{tile.sequence} * step.table_width) {}

  INLINE PagedKey find(const Step& step, const Tile& tile, int key) const {
    const u32 position = key + tile.cache_offset;
    u32 page = position / step.block_size;
    asm("" : "+r"(page));  // or the compiler divides a second time for the remainder
    return {u32(key < tile.keys.end ? table[page] : -1), position - page * step.block_size};
  }

  // Checks this thread's share of the block table. A tile's splits cover the whole sequence, so a bad block makes all
  // of its rows NaN.
  template <class Team = WholeBlock>
  INLINE bool has_bad_index(const Step& step, const Tile& tile) const {
    if (tile.kind != Kind::kSequence) return tile.kind == Kind::kBadIndex;
    const u32 begin = tile.split == 0 ? tile.window_begin(step, 0) : tile.keys.begin;
    const u32 end = tile.split == tile.splits - 1 ? tile.length : tile.keys.end;
    const u32 blocks = tile.length ? ceil_div<u32>(tile.cache_offset + end, step.block_size) : 0;
    bool bad = false;
    for (u32 i = (tile.cache_offset + begin) / step.block_size + Team::thread(); i < blocks; i += Team::size()) {
      bad |= u32(table[i]) >= step.num_blocks;
    }
    return bad;
  }
};
