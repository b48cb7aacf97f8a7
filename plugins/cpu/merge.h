#pragma once

#include "cpu/executor.h"

namespace kvplug::cpu {

struct Merge {
  ElementType type;
  int64_t rows, size;
  struct Side {
    const void* output;  // [rows][size]
    const float* lse;    // [rows]
  } sides[2];
  void* output;
  float* lse;
};

void merge_attention(const Executor& executor, const Merge& merge);

}  // namespace kvplug::cpu
