// The ops' tensors, as the CPU code sees them. Whoever builds these has checked them.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/element_type.h"

namespace kvplug::cpu {

// [tokens, heads, size], perhaps inside a larger buffer. Strides are in elements.
struct TokenRows {
  const void* data;
  ElementType type;
  int64_t token_stride, head_stride;

  const char* row(int64_t token, int64_t head) const {
    return static_cast<const char*>(data) + (token * token_stride + head * head_stride) * element_bytes(type);
  }
};

// [num_blocks, block_size, kv_heads, size]
struct Cache {
  void* data;
  ElementType type;
  int64_t block_size, kv_heads, size;
  const std::vector<float>& scales;  // one, or one a head

  float scale(int64_t head) const { return scales[scales.size() == 1 ? 0 : head]; }
  int64_t head_bytes() const { return size * element_bytes(type); }
  char* row(int64_t slot, int64_t head) const {
    return static_cast<char*>(data) + (slot * kv_heads + head) * head_bytes();
  }
};

// Which tokens of a step belong to which sequence, and where each sequence lies in the cache.
struct Sequences {
  int64_t batch, table_width;
  const int32_t *block_table, *seq_lens, *cu_seqlens_q;

  int64_t queries(int64_t sequence) const { return cu_seqlens_q[sequence + 1] - cu_seqlens_q[sequence]; }
  const int32_t* blocks(int64_t sequence) const { return block_table + sequence * table_width; }
};

}  // namespace kvplug::cpu
