#pragma once

#include "cpu/runner.h"
#include "cpu/views.h"

namespace kvplug::cpu {

struct Attention {
  TokenRows query;
  int64_t tokens, heads;
  Cache keys, values;
  Sequences sequences;
  bool causal;
  int64_t window;
  const int32_t* tree_mask;  // [tokens][tree_words], or null
  int64_t tree_words;
  float scale, softcap;
  const float* sinks;  // [heads], or null
  void* output;        // [tokens][heads][values.size], of the query's type
  float* lse;          // [tokens][heads], or null

  int64_t group() const { return heads / keys.kv_heads; }
};

void attend(const Runner& runner, const Attention& attention);

}  // namespace kvplug::cpu
