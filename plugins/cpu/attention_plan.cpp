#include "cpu/attention_plan.h"

#include <algorithm>

namespace kvplug::cpu {
namespace {

// A sequence is cut into about this many tasks, if it is long enough.
constexpr int64_t kTasksWanted = 16;
// Up to this many rows a KV head, copying tiles out of the cache costs prefill more than its faster matmuls save.
constexpr int64_t kMaxDecodeRows = 64;
// Decode takes KV heads together, as they are stored, until their queries and sums would crowd the L2 cache.
constexpr int64_t kDecodeFloats = 64 * 1024;
// Prefill copies each tile once for all of a block's rows. So a block is as large as fits in the caches, while leaving
// enough blocks for the threads.
constexpr int64_t kPrefillFloats = 192 * 1024;
constexpr int64_t kPrefillBlocksWanted = 32;
constexpr int64_t kPrefillRowUnit = 48;  // whole panels on every instruction set
constexpr int64_t kSplitUnit = 128;      // whole tiles in both kernels
constexpr int64_t kMaxDecodeSplitKeys = 2048;
constexpr int64_t kMinDecodeProducts = 128 * 1024;

int64_t divide_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }

// Returns the size of the fewest equal parts of `total` that are at most `limit`.
int64_t even_part(int64_t total, int64_t limit) { return divide_up(total, divide_up(total, limit)); }

// Returns how many tasks to make of so many multiplications. Each task starts with a wait for memory that nothing
// hides, so tasks grow in length as they grow in number.
int64_t decode_tasks(int64_t products) {
  int64_t tasks = 1;
  while (tasks < kTasksWanted && 4 * tasks * tasks * kMinDecodeProducts <= products) tasks *= 2;
  return tasks;
}

bool needs_any(const Attention& attention, int64_t first_token, int64_t end_token) {
  if (!attention.needed) return true;
  const auto next = std::ranges::lower_bound(*attention.needed, first_token);
  return next != attention.needed->end() && *next < end_token;
}

void plan_sequence(const Attention& attention, const Visibility& visibility, const Kernels& kernels, int64_t sequence,
                   std::vector<RowBlock>& blocks) {
  const int64_t group = attention.group(), kv_heads = attention.kv_heads;
  const int64_t rows = attention.sequences.queries(sequence) * group;
  const int64_t key_floats = attention.keys.size + attention.rotary.size;
  const int64_t row_floats = key_floats + attention.values.size;
  const int64_t row_products = row_floats + (attention.paired ? key_floats : 0);
  const bool decode = rows <= kMaxDecodeRows;
  // Each split costs a set of partial results, so prefill, with its many rows, needs more keys to make one worthwhile.
  // Wide latent rows get a lower minimum, or one token's heads would be left to a single thread.
  const int64_t min_split_keys = kSplitUnit * (decode ? 1 : row_products > 1024 ? 4 : 8);

  int64_t block_heads = 1, block_rows = rows;
  if (decode) {
    block_heads = even_part(kv_heads, std::max<int64_t>(1, kDecodeFloats / (rows * row_floats)));
  } else {
    const int64_t units = divide_up(rows, kPrefillRowUnit);
    const int64_t fitting = kPrefillFloats / row_floats / kPrefillRowUnit;
    // Rounding a tile costs as much again as copying it.
    const int64_t wanted = kPrefillBlocksWanted / (attention.rounds(kernels) ? 2 : 1);
    const int64_t limit = std::clamp<int64_t>(std::min(fitting, units * kv_heads / wanted), 3, 16);
    block_rows = even_part(units, limit) * kPrefillRowUnit;
  }
  const int64_t parts = divide_up(kv_heads, block_heads) * divide_up(rows, block_rows);

  for (int64_t row = 0; row < rows; row += block_rows) {
    const int64_t end_row = std::min(rows, row + block_rows);
    const int64_t first_token = attention.sequences.cu_seqlens_q[sequence];
    if (!needs_any(attention, first_token + row / group, first_token + divide_up(end_row, group))) continue;
    int64_t begin = INT64_MAX, end = 0;
    for (int64_t i = row / group; i < divide_up(end_row, group); ++i) {
      begin = std::min(begin, visibility[first_token + i].begin);
      end = std::max(end, visibility[first_token + i].end);
    }
    const int64_t tasks =
        decode ? decode_tasks((end - begin) * kv_heads * row_products * std::max<int64_t>(rows, 4)) : kTasksWanted;
    int64_t split_keys = std::max(divide_up(end - begin, divide_up(tasks, parts)), min_split_keys);
    if (decode) split_keys = std::min(split_keys, kMaxDecodeSplitKeys);
    split_keys = divide_up(split_keys, kSplitUnit) * kSplitUnit;
    const int64_t splits = divide_up(end - begin, split_keys);
    for (int64_t head = 0; head < kv_heads; head += block_heads) {
      blocks.push_back({
          .kernel = decode ? &kernels.decode : &kernels.prefill,
          .sequence = sequence,
          .first_head = head,
          .first_row = row,
          .heads = int(std::min(block_heads, kv_heads - head)),
          .rows = int(end_row - row),
          .begin = begin,
          .end = end,
          .splits = splits,
          .split_keys = split_keys,
      });
    }
  }
}

}  // namespace

AttentionPlan plan_attention(const Attention& attention, const Visibility& visibility, const Kernels& kernels,
                             int64_t shares) {
  AttentionPlan plan;
  for (int64_t sequence = 0; sequence < attention.sequences.batch; ++sequence) {
    if (attention.sequences.queries(sequence)) plan_sequence(attention, visibility, kernels, sequence, plan.blocks);
  }
  for (int64_t index = 0; index < int64_t(plan.blocks.size()); ++index) {
    const RowBlock& block = plan.blocks[index];
    for (int64_t split = 0; split < std::max<int64_t>(1, block.splits); ++split) {
      const int64_t keys = std::min(block.split_keys, block.end - block.begin - split * block.split_keys);
      plan.tasks.push_back({index, split, keys * block.heads * block.rows});
    }
  }
  const auto start = [&](int64_t share) {
    return plan.tasks.begin() + divide_up(std::ssize(plan.tasks) * share, shares);
  };
  for (int64_t share = 0; share < shares; ++share) {
    std::ranges::sort(start(share), start(share + 1), std::greater{}, &Task::cost);
  }
  return plan;
}

}  // namespace kvplug::cpu
