// The ops' tensors, as the CPU code sees them. Whoever builds these has checked them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/kernels.h"

namespace kvplug::cpu {

inline int padded(int64_t size) { return int((size + kRowPadding - 1) / kRowPadding * kRowPadding); }

// [tokens, heads, size], perhaps inside a larger buffer. Strides are in elements.
struct TokenRows {
  const void* data;
  ElementType type;
  int64_t token_stride, head_stride;

  const char* row(int64_t token, int64_t head) const {
    return static_cast<const char*>(data) + (token * token_stride + head * head_stride) * element_bytes(type);
  }
};

// Keys or values as attention reads them: `size` elements for each position and KV head.
struct KeyRows {
  const char* data;
  ElementType type;
  int64_t size;
  int64_t block_size;             // 0: not paged, but packed by cu_seqlens_k
  int64_t row_bytes, head_bytes;  // strides
  std::span<const float> scales;  // one, or one a head

  float scale(int64_t head) const { return scales[scales.size() == 1 ? 0 : head]; }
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

  // Elements [first, first + count) of each head. A lone head serves any number of KV heads.
  KeyRows slice(int64_t first, int64_t count) const {
    const char* start = row(0, 0) + first * element_bytes(type);
    return {start, type, count, block_size, kv_heads * head_bytes(), kv_heads > 1 ? head_bytes() : 0, scales};
  }
};

// Which tokens of a step belong to which sequence, and where each sequence lies in the cache.
struct Sequences {
  int64_t batch, table_width;
  const int32_t *block_table, *cu_seqlens_q;
  const int32_t *seq_lens, *cu_seqlens_k;  // one of them is null
  const int32_t* cache_offsets;            // or null

  int64_t queries(int64_t sequence) const { return cu_seqlens_q[sequence + 1] - cu_seqlens_q[sequence]; }
  int64_t keys(int64_t sequence) const {
    return seq_lens ? seq_lens[sequence] : cu_seqlens_k[sequence + 1] - cu_seqlens_k[sequence];
  }
  int64_t offset(int64_t sequence) const { return cache_offsets ? cache_offsets[sequence] : 0; }
  const int32_t* blocks(int64_t sequence) const { return block_table + sequence * table_width; }
};

}  // namespace kvplug::cpu
