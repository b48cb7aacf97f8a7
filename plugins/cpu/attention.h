#pragma once

#include "cpu/executor.h"
#include "cpu/views.h"

namespace kvplug::cpu {

// What the three attention ops have in common.
struct Attention {
  TokenRows query;
  int64_t tokens, heads, kv_heads = 1;
  KeyRows keys{}, values{};
  KeyRows rotary{};     // the end of each key, where that is stored apart from the rest
  bool paired = false;  // as in Pass; set by attend()
  Sequences sequences;
  bool causal;
  int64_t window;
  const int32_t* tree_mask = nullptr;  // [tokens][tree_words]
  int64_t tree_words = 0;
  double scale;
  float softcap = 0;
  const float* sinks = nullptr;  // [heads]
  ElementType output_type;
  void* output;  // [tokens][heads][values.size]
  float* lse;    // [tokens][heads], or null

  int64_t group() const { return heads / kv_heads; }
};

void attend(const Executor& executor, const Attention& attention);

}  // namespace kvplug::cpu
