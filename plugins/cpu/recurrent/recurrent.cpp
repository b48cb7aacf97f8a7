#include "cpu/recurrent/recurrent.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/aligned_buffer.h"

namespace kvplug::cpu::recurrent {
namespace {

constexpr int kChannelsPerTask = 512;
constexpr int64_t kMostHeadsPerTask = 4;
constexpr int64_t kEnoughTasks = 16;

int64_t real_tokens(const Slots& slots) { return slots.cu_seqlens_q[slots.batch]; }

void zero_padding(void* output, const Slots& slots, int64_t tokens, int64_t row_bytes) {
  const int64_t first = real_tokens(slots);
  if (first < tokens) std::memset(static_cast<char*>(output) + first * row_bytes, 0, (tokens - first) * row_bytes);
}

// The sequences that have tokens. The longest come first, so that no thread is left with one at the end.
std::vector<int64_t> longest_first(const Slots& slots) {
  const auto length = [&](int64_t b) { return slots.cu_seqlens_q[b + 1] - slots.cu_seqlens_q[b]; };
  std::vector<int64_t> sequences;
  for (int64_t b = 0; b < slots.batch; ++b) {
    if (length(b)) sequences.push_back(b);
  }
  std::ranges::sort(sequences, std::ranges::greater{}, length);
  return sequences;
}

// The value heads of one task share the work on their queries and keys. How many they are changes no result.
int64_t heads_per_task(const LinearAttention& attention) {
  const int64_t group = attention.value_heads / attention.key_heads;
  int64_t heads = std::clamp<int64_t>(attention.value_heads / kEnoughTasks, 1, kMostHeadsPerTask);
  while (group % heads) --heads;
  return heads;
}

// Cuts a sequence into runs that end where a state is written. Each run starts from the slot that the last one wrote.
void attend_sequence(const Kernels& kernels, const LinearAttention& attention, int64_t sequence, int64_t first_head,
                     int64_t heads) {
  thread_local AlignedBuffer scratch;
  const Slots& slots = attention.slots;
  const auto state_at = [&](int64_t slot) -> float* {
    if (slot < 0) return nullptr;
    return attention.pool + (slot * attention.value_heads + first_head) * attention.key_size * attention.value_size;
  };
  const float* before = state_at(slots.initial[sequence]);
  int64_t first = slots.cu_seqlens_q[sequence];
  const int64_t end = slots.cu_seqlens_q[sequence + 1];
  for (int64_t token = first; token < end; ++token) {
    if (slots.mapping[token] < 0 && token + 1 < end) continue;
    const Run run{first, token + 1, first_head, heads, before, state_at(slots.mapping[token])};
    const bool is_decode = token == first && run.before && run.after && attention.value_size % kRowPadding == 0;
    const RunKernel& kernel = is_decode ? kernels.decode : kernels.prefill;
    kernel.run(attention, run, scratch.reserve(kernel.scratch_floats(attention, run)));
    before = run.after;
    first = run.end_token;
  }
}

}  // namespace

void convolve(const Executor& executor, const Convolution& convolution) {
  if (!convolution.tokens) return;
  const Kernels& kernels = executor.kernels.recurrent;
  // A task has all the tokens of its channels, so it reads a state before any token overwrites it.
  executor.parallel_for((convolution.channels + kChannelsPerTask - 1) / kChannelsPerTask, [&](int64_t task) {
    thread_local AlignedBuffer buffer;
    const int64_t first = task * kChannelsPerTask;
    const int channels = int(std::min<int64_t>(kChannelsPerTask, convolution.channels - first));
    float* scratch = buffer.reserve(kernels.convolution_scratch_floats(convolution, channels));
    kernels.convolve(convolution, first, channels, scratch);
  });
  zero_padding(convolution.output, convolution.slots, convolution.tokens,
               convolution.channels * element_bytes(convolution.type));
}

void attend(const Executor& executor, const LinearAttention& attention) {
  const std::vector<int64_t> sequences = longest_first(attention.slots);
  const int64_t heads = heads_per_task(attention);
  const int64_t tasks_per_sequence = attention.value_heads / heads;
  executor.parallel_for(std::ssize(sequences) * tasks_per_sequence, [&](int64_t task) {
    attend_sequence(executor.kernels.recurrent, attention, sequences[task / tasks_per_sequence],
                    task % tasks_per_sequence * heads, heads);
  });
  zero_padding(attention.output, attention.slots, attention.tokens,
               attention.value_heads * attention.value_size * element_bytes(attention.type));
}

}  // namespace kvplug::cpu::recurrent
