// A block's work item: its rows, its keys, and which of the keys each row sees.
#pragma once

#include "attention/work.cuh"

struct Range {
  int begin, end;
};

// The bits of `range` among the 32 that start at `first`.
INLINE u32 range_bits(Range range, int first) {
  const auto below = [&](int bound) { return __funnelshift_lc(kAllLanes, 0, max(bound, first) - first); };
  return below(range.end) & ~below(range.begin);
}

struct Tile : WorkItem {
  int kv_head;
  int first_row, rows;
  Range keys;                                  // those of this split
  Range seen_by_all;                           // keys that need no mask
  int first_packed_key = 0, cache_offset = 0;  // MLAPrefill's

  INLINE Tile(const WorkItem* items, u32 work, const Step& step, int tile_rows, int tile_keys)
      : WorkItem(load(items + work / step.kv_heads)),
        kv_head(work % step.kv_heads),
        first_row(row_tile * tile_rows),
        rows(min(tile_rows, count * step.group - first_row)),
        keys{},
        seen_by_all{} {
    if (kind != Kind::kSequence) return;
    const int first = own_token(step, 0), last = own_token(step, rows - 1);
    const bool tree = is_tree(step);
    // A draft's window starts from its depth, which can be anything up to its index.
    const Range seen{window_begin(step, tree ? 0 : first), step.causal ? max(0, past() + last + 1) : length};
    seen_by_all = {window_begin(step, last), !step.causal ? length : tree ? past() : past() + first + 1};

    const u32 key_tiles = ceil_div<u32>(seen.end - seen.begin, tile_keys);
    const u32 each = key_tiles / splits, extra = key_tiles % splits;
    const auto start = [&](u32 n) { return min(seen.end, int(seen.begin + (n * each + min(n, extra)) * tile_keys)); };
    keys = {start(split), start(split + 1)};
  }

  // Negative if MLAPrefill has more queries than keys.
  INLINE int past() const { return length - count; }
  INLINE bool is_tree(const Step& step) const { return (count - 1) / 32 < step.tree_words && step.tree_words; }
  INLINE int own_token(const Step& step, int row) const { return u32(first_row + row) / step.group; }
  INLINE int token(const Step& step, int row) const { return first_token + own_token(step, row); }
  INLINE int head(const Step& step, int row) const { return kv_head * step.group + u32(first_row + row) % step.group; }

  // Clamped before the subtraction, which could overflow from a negative position.
  INLINE int window_begin(const Step& step, int depth) const {
    return step.window ? max(past() + depth + 1, step.window) - step.window : 0;
  }

  // Bit i: whether the row sees key `first_key + i`.
  INLINE u32 visible(const Step& step, const u32* tree_mask, int row, int first_key) const {
    if (row >= rows) return 0;
    if (!step.causal) return range_bits({0, length}, first_key);
    const int own = own_token(step, row);
    if (is_tree(step)) return visible_in_tree(step, tree_mask, own, first_key);
    return range_bits({window_begin(step, own), past() + own + 1}, first_key);
  }

 private:
  INLINE const u32* tree_row(const Step& step, const u32* tree_mask, int own) const {
    return tree_mask + i64{first_token + own} * step.tree_words;
  }

  INLINE int depth(const Step& step, const u32* tree_mask, int own) const {
    const u32* words = tree_row(step, tree_mask, own);
    int ancestors = 0;
#pragma unroll 1
    for (int first = 0; first < own; first += 32) ancestors += __popc(words[first / 32] & range_bits({0, own}, first));
    return ancestors;
  }

  INLINE u32 visible_in_tree(const Step& step, const u32* tree_mask, int own, int first_key) const {
    const int begin = step.window ? window_begin(step, depth(step, tree_mask, own)) : 0;
    const int first_draft = first_key - past();
    const auto word = [&](int i) { return u32(i) <= own / 32 ? tree_row(step, tree_mask, own)[i] : 0; };
    u32 drafts = __funnelshift_r(word(first_draft >> 5), word((first_draft >> 5) + 1), first_draft);
    drafts &= range_bits({past(), past() + own + 1}, first_key);
#pragma unroll 1
    for (u32 left = begin > past() ? drafts : 0; left; left &= left - 1) {
      const int bit = __ffs(left) - 1;
      if (past() + depth(step, tree_mask, first_draft + bit) < begin) drafts ^= 1u << bit;
    }
    return range_bits({begin, past()}, first_key) | drafts;
  }
};
