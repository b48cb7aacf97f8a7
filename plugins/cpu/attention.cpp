// Runs an attention plan: feeds each task to its kernel, and merges a block's split-K results into its output rows.
#include "cpu/attention.h"

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>

#include "cpu/aligned_buffer.h"
#include "cpu/attention_plan.h"
#include "cpu/prefetch.h"

namespace kvplug::cpu {
namespace {

constexpr double kLog2E = 1.4426950408889634;

// A KV head's query rows and output rows lie too far apart for the hardware prefetcher, so we prefetch this far ahead.
constexpr int64_t kRowsAhead = 16;

// The partial result of one split of a block's keys. Pass describes the arrays.
struct Partial {
  float *maxima, *sums, *weighted;

  static int64_t floats(const Attention& attention, const RowBlock& block) {
    return padded(block.heads * block.rows) * 2 + int64_t(block.heads) * block.rows * padded(attention.values.size);
  }

  Partial(const Attention& attention, const RowBlock& block, float* partials, int64_t split)
      : maxima(partials + split * floats(attention, block)),
        sums(maxima + padded(block.heads * block.rows)),
        weighted(sums + padded(block.heads * block.rows)) {}
};

// Calls visit(index in the block, token, KV head, query head) for each of a block's rows.
template <class Visit>
void for_each_row(const Attention& attention, const RowBlock& block, Visit visit) {
  const int64_t group = attention.group(), first_token = attention.sequences.cu_seqlens_q[block.sequence];
  int64_t index = 0;
  for (int64_t kv_head = block.first_head; kv_head < block.first_head + block.heads; ++kv_head) {
    int64_t token = first_token + block.first_row / group, member = block.first_row % group;
    for (int row = 0; row < block.rows; ++row) {
      visit(index++, token, kv_head, kv_head * group + member);
      if (++member == group) {
        member = 0;
        ++token;
      }
    }
  }
}

int64_t tokens_ahead(const Attention& attention) { return 1 + (kRowsAhead - 1) / attention.group(); }

PagedRows paged_rows(const KeyRows& rows, const Sequences& sequences, const RowBlock& block) {
  // Packed rows are one endless block.
  static constexpr int32_t only_block = 0;
  if (!rows.size) return {};
  const bool paged = rows.block_size;
  return {
      .base = rows.data + block.first_head * rows.head_bytes,
      .type = rows.type,
      .blocks = paged ? sequences.blocks(block.sequence) : &only_block,
      .block_size = paged ? rows.block_size : INT64_MAX,
      .offset = paged ? sequences.offset(block.sequence) : sequences.cu_seqlens_k[block.sequence],
      .row_bytes = rows.row_bytes,
      .head_bytes = rows.head_bytes,
      .size = int(rows.size),
      .padded_size = padded(rows.size),
  };
}

// Products of bfloat16 values are exact in float32, so a CPU that forms them two at a time loses only subnormals.
bool can_pair(const Kernels& kernels, const Attention& attention) {
  const auto fits = [](const KeyRows& part) {
    return !part.size || (part.type == ElementType::bfloat16 && part.size % 2 == 0);
  };
  return kernels.has_bf16_dot && attention.query.type == ElementType::bfloat16 && fits(attention.keys) &&
         fits(attention.rotary);
}

KeyRows as_pairs(KeyRows rows) {
  rows.type = ElementType::float32;
  rows.size /= 2;
  return rows;
}

// Returns the same call, with each two bfloat16 values of a key taken as one element.
Attention with_paired_keys(Attention attention) {
  attention.keys = as_pairs(attention.keys);
  attention.rotary = as_pairs(attention.rotary);
  attention.paired = true;
  return attention;
}

// Copies a query into a padded part for each part of the keys. Unless it is paired, it is upcast to float32, with every
// scale of its scores folded in.
void prepare_query(const Kernels& kernels, const Attention& attention, const char* stored, int64_t kv_head,
                   float* query) {
  const ElementType type = attention.paired ? ElementType::float32 : attention.query.type;
  for (const KeyRows* part : {&attention.keys, &attention.rotary}) {
    const int64_t size = part->size;
    if (!size) continue;
    const float factor = attention.paired ? 1 : float(kLog2E * attention.scale * part->scale(kv_head));
    kernels.upcast(type, stored, query, size, factor);
    stored += size * element_bytes(type);
    query += padded(size);
  }
}

void run_split(const Kernels& kernels, const Attention& attention, const Visibility& visibility, const RowBlock& block,
               int64_t split, const Partial& partial) {
  thread_local AlignedBuffer query_buffer, scratch;
  const int64_t stride = padded(attention.keys.size) + padded(attention.rotary.size);
  float* queries = query_buffer.reserve(block.heads * block.rows * stride);
  const int64_t bytes =
      (attention.keys.size + attention.rotary.size) * (attention.paired ? 4 : element_bytes(attention.query.type));
  const int64_t ahead = tokens_ahead(attention);
  std::vector<RowMask> masks(block.rows);
  for_each_row(attention, block, [&](int64_t index, int64_t token, int64_t kv_head, int64_t head) {
    if (token + ahead < attention.tokens) prefetch_to_read(attention.query.row(token + ahead, head), bytes);
    prepare_query(kernels, attention, attention.query.row(token, head), kv_head, queries + index * stride);
    if (index < block.rows) masks[index] = visibility[token];
  });

  const int64_t begin = block.begin + split * block.split_keys;
  const Pass pass{
      .queries = queries,
      .masks = masks.data(),
      .heads = block.heads,
      .rows = block.rows,
      .keys = paged_rows(attention.keys, attention.sequences, block),
      .values = paged_rows(attention.values, attention.sequences, block),
      .rotary = paged_rows(attention.rotary, attention.sequences, block),
      .begin = begin,
      .end = std::min(block.end, begin + block.split_keys),
      .softcap = float(std::min<double>(kLog2E * attention.softcap, FLT_MAX)),
      .paired = attention.paired,
      .score_scale = attention.paired ? float(kLog2E * attention.scale) : 1,
      .rounded = attention.rounds(kernels),
      .winograd = kernels.has_spare_adders,
      .maxima = partial.maxima,
      .sums = partial.sums,
      .weighted = partial.weighted,
  };
  block.kernel->run(pass, scratch.reserve(block.kernel->scratch_floats(pass)));
}

char* output_row(const Attention& attention, int64_t row) {
  return static_cast<char*>(attention.output) + row * attention.values.size * element_bytes(attention.output_type);
}

void clear_rows(const Attention& attention, int64_t first, int64_t end) {
  std::fill(output_row(attention, first), output_row(attention, end), 0);
}

void merge_splits(const Kernels& kernels, const Attention& attention, const RowBlock& block, float* partials) {
  const int64_t size = attention.values.size, split_floats = Partial::floats(attention, block);
  const int64_t ahead = tokens_ahead(attention), bytes = size * element_bytes(attention.output_type);
  const Partial first(attention, block, partials, 0);
  std::vector<float> factors(block.splits);
  for_each_row(attention, block, [&](int64_t index, int64_t token, int64_t kv_head, int64_t head) {
    const int64_t row = token * attention.heads + head;
    if (token + ahead < attention.tokens)
      prefetch_to_write(output_row(attention, row + ahead * attention.heads), bytes);
    // The sink joins here: inside a split it would be counted once for each split.
    const double sink = attention.sinks ? kLog2E * attention.sinks[head] : -INFINITY;
    double maximum = sink;
    for (int64_t split = 0; split < block.splits; ++split) {
      maximum = std::max<double>(maximum, first.maxima[split * split_floats + index]);
    }
    double sum = attention.sinks ? std::exp2(sink - maximum) : 0;
    for (int64_t split = 0; split < block.splits; ++split) {
      const float below = float(first.maxima[split * split_floats + index] - maximum);
      factors[split] = below == 0 ? 1 : std::exp2(below);
      sum += factors[split] * first.sums[split * split_floats + index];
    }

    if (attention.lse) attention.lse[row] = sum == 0 ? -INFINITY : float((maximum + std::log2(sum)) / kLog2E);
    if (sum == 0 || !block.splits) return clear_rows(attention, row, row + 1);
    const double scale = attention.values.scale(kv_head) / sum;
    for (float& factor : factors) factor = float(factor * scale);
    const WeightedRows terms{first.weighted + index * padded(size), factors.data(), block.splits, split_floats};
    kernels.weighted_sum(attention.output_type, terms, output_row(attention, row), size);
  });
}

void clear_padding(const Attention& attention) {
  const int64_t first = attention.sequences.cu_seqlens_q[attention.sequences.batch] * attention.heads;
  const int64_t end = attention.tokens * attention.heads;
  clear_rows(attention, first, end);
  if (attention.lse) std::fill(attention.lse + first, attention.lse + end, -INFINITY);
}

}  // namespace

struct AttentionTasks::State {
  const Kernels& kernels;
  const Attention attention;
  const int64_t shares;
  const Visibility visibility{attention};
  const AttentionPlan plan = plan_attention(attention, visibility, kernels, shares);
  std::vector<std::atomic<int64_t>> finished = std::vector<std::atomic<int64_t>>(plan.blocks.size());
  // A block with several splits keeps their results in a buffer that all threads share. A block of one split needs
  // none.
  std::vector<int64_t> offsets{0};
  AlignedBuffer shared{};
};

AttentionTasks::AttentionTasks(const Kernels& kernels, const Attention& attention, int64_t shares)
    : state_(new State{kernels, can_pair(kernels, attention) ? with_paired_keys(attention) : attention, shares}) {
  std::vector<int64_t>& offsets = state_->offsets;
  for (const RowBlock& block : state_->plan.blocks) {
    offsets.push_back(offsets.back() + (block.splits > 1 ? block.splits * Partial::floats(attention, block) : 0));
  }
  state_->shared.reserve(offsets.back());
  clear_padding(attention);
}

AttentionTasks::~AttentionTasks() = default;

int64_t AttentionTasks::count() const { return std::ssize(state_->plan.tasks); }

void AttentionTasks::run(int64_t index) {
  thread_local AlignedBuffer own;
  auto& [kernels, attention, shares, visibility, plan, finished, offsets, shared] = *state_;
  const Task& task = plan.tasks[index];
  const RowBlock& block = plan.blocks[task.block];
  float* partials =
      block.splits > 1 ? shared.data() + offsets[task.block] : own.reserve(Partial::floats(attention, block));
  if (!block.splits) return merge_splits(kernels, attention, block, partials);
  run_split(kernels, attention, visibility, block, task.split, Partial(attention, block, partials, task.split));
  // The thread that finishes a block's last split merges them all.
  if (++finished[task.block] == block.splits) merge_splits(kernels, attention, block, partials);
}

void attend(const Executor& executor, const Attention& attention) {
  AttentionTasks tasks(executor.kernels, attention, 1);
  executor.parallel_for(tasks.count(), [&](int64_t index) { tasks.run(index); });
}

}  // namespace kvplug::cpu
