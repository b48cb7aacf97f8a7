// The producer warpgroup. It fetches work items and copies their queries, keys and values, ahead of the two consumers.
//
// It uses cp.async and not TMA, so that a page may have any size, and rows past a sequence's length arrive as zeros.
#pragma once

#include "attention/hopper/loads.cuh"
#include "attention/hopper/shape.cuh"
#include "attention/pages.cuh"

struct Producer {
  using KeyCopier = RowCopier<Keys, kKeySize>;
  using QueryCopier = RowCopier<Queries, kKeySize>;

  const Params& p;
  Stages& stages;
  Turns turns;

  INLINE void run() {
    u32 work = blockIdx.x;
    do {
      const Tile tile = p.tile(work, kTileRows, kTileKeys);
      if (tile.kind == Kind::kUnused) break;
      const Pages pages(p.block_table, p.step, tile);
      const PagedKey first = pages.find(p.step, tile, tile.keys.begin + KeyCopier::own_row());
      const bool has_bad_index = Producers::sync_any(pages.has_bad_index<Producers>(p.step, tile));
      assign([&](Assignment& next) { next = {tile, has_bad_index}; });
      if (tile.keys.begin < tile.keys.end) copy_all(tile, pages, first);
    } while ((work = fetch_work<Producers>(p.counters, stages.fetched_work)));
    assign([](Assignment& next) { next.tile.kind = Kind::kUnused; });
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  template <class Fill>
  INLINE void assign(Fill fill) {
    // No other thread may wait here: nothing keeps the barrier from going on to its next phase before a slow one looks.
    if (Producers::thread() == 0) {
      fill(stages.assignments[stages.assignment_ring.wait_empty(turns.assignments)]);
      stages.assignment_ring.full(turns.assignments).arrive();
    }
    __syncwarp();
    ++turns.assignments;
  }

  // Copies an item's data in the order of use: a tile's values are needed only after the next tile's keys.
  INLINE void copy_all(const Tile& tile, const Pages& pages, PagedKey next) {
    int slot = -1;
    for (int tile_key = tile.keys.begin;; tile_key += kTileKeys, ++turns.keys) {
      const int previous_slot = slot;
      if (tile_key < tile.keys.end) {
        slot = next.slot(p.step);
        next = pages.find(p.step, tile, tile_key + kTileKeys + KeyCopier::own_row());
        copy_keys(tile, tile_key, slot);
      }
      if (tile_key == tile.keys.begin) {
        copy_queries(tile);
      } else {
        copy_previous_values(tile, tile_key, previous_slot);
      }
      if (tile_key >= tile.keys.end) return;
    }
  }

  // `own_slot` is that of the lane's own row, and negative if there is no such key.
  template <class Rows, int kSize>
  INLINE void copy_head(u8* to, const Activation* from, const Tile& tile, int tile_key, int own_slot) const {
    const int token = kPacked && own_slot >= 0 ? tile.first_packed_key + tile_key + KeyCopier::own_row() : own_slot;
    RowCopier<Rows, kSize>::copy(to, from + u32(tile.kv_head) * kSize, p.step.kv_heads * kSize * 2, token);
  }

  INLINE void copy_keys(const Tile& tile, int tile_key, int own_slot) {
    u8* to = stages.keys(stages.key_ring.wait_empty(turns.keys));
    copy_head<Keys, kKeySize>(to, p.keys, tile, tile_key, own_slot);
    if (kPacked) {
      RowCopier<RotaryKeys, kRotarySize>::copy(to + Keys::kBytes, p.rotary_keys, p.rotary_pitch * 2, own_slot);
    }
    stages.key_ring.full(turns.keys).arrive_after_copies();
  }

  INLINE void copy_previous_values(const Tile& tile, int tile_key, int own_slot) {
    if (kLatent) return;
    u8* to = stages.values(stages.value_ring.wait_empty(turns.keys - 1));
    copy_head<Values, kValueSize>(to, p.values, tile, tile_key - kTileKeys, own_slot);
    stages.value_ring.full(turns.keys - 1).arrive_after_copies();
  }

  INLINE void copy_queries(const Tile& tile) {
    using RotaryCopier = RowCopier<RotaryQueries, kRotarySize>;
    constexpr i64 kNoRow = -8;  // elements, which keeps its address on 16 bytes
    const int row = QueryCopier::own_row();
    const i64 own = row < tile.rows
                        ? p.query_placement.row(p.query, tile.token(p.step, row), tile.head(p.step, row)) - p.query
                        : kNoRow;
    stages.query_ring.wait_empty(turns.queries);
    if (p.query_placement.rows_are_aligned(p.query)) {
      QueryCopier::copy(stages.queries, p.query, 2, own);
      if (kPacked) RotaryCopier::copy(stages.queries + Queries::kBytes, p.query + kKeySize, 2, own);
    } else {
      QueryCopier::copy_by_elements(stages.queries, p.query, own);
      if (kPacked) RotaryCopier::copy_by_elements(stages.queries + Queries::kBytes, p.query + kKeySize, own);
      // The consumers fence too, but for plain stores, widely used kernels rely on a fence by the writer.
      fence_proxy();
    }
    Mbarrier& full = stages.query_ring.full(turns.queries++);
    full.arrive_after_copies();
    full.arrive_as_warp();  // for plain stores
  }
};
