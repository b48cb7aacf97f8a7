#pragma once

#include <memory>
#include <optional>
#include <span>

#include "cpu/executor.h"
#include "cpu/views.h"

namespace kvplug::cpu {

// What the three attention ops have in common.
struct Attention {
  TokenRows query;
  int64_t tokens, heads, kv_heads = 1;
  KeyRows keys{}, values{};
  KeyRows rotary{};        // the end of each key, where that is stored apart from the rest
  bool paired = false;     // as in Pass; set by AttentionTasks
  bool may_round = false;  // as in Pass, because the operands come from int8 activations
  Sequences sequences;
  bool causal;
  int64_t window;
  const int32_t* tree_mask = nullptr;  // [tokens][tree_words]
  int64_t tree_words = 0;
  double scale;
  float softcap = 0;
  const float* sinks = nullptr;  // [heads]
  // In ascending order, the only tokens whose output is needed. Others may be left unwritten.
  std::optional<std::span<const int64_t>> needed{};
  ElementType output_type;
  void* output;  // [tokens][heads][values.size]
  float* lse;    // [tokens][heads], or null

  int64_t group() const { return heads / kv_heads; }
  bool rounds(const Kernels& kernels) const { return may_round && kernels.has_short_dot; }
};

// One call's work, cut into tasks. Any threads may run them, best in their order, once the keys are in the cache.
// That order holds within each of `shares` equal runs, which follow the order of the tokens.
class AttentionTasks {
 public:
  AttentionTasks(const Kernels& kernels, const Attention& attention, int64_t shares);
  ~AttentionTasks();

  int64_t count() const;
  void run(int64_t index);

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

void attend(const Executor& executor, const Attention& attention);

}  // namespace kvplug::cpu
