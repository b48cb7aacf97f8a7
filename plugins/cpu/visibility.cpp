#include "cpu/visibility.h"

#include <algorithm>

namespace kvplug::cpu {
namespace {

int32_t bits_below(const int32_t* words, int64_t index) {
  int32_t count = __builtin_popcount(uint32_t(words[index / 32]) & ((1u << index % 32) - 1));
  for (int64_t word = 0; word < index / 32; ++word) count += __builtin_popcount(uint32_t(words[word]));
  return count;
}

}  // namespace

Visibility::Visibility(const Attention& attention)
    : masks_(attention.tokens), depths_(attention.tree_mask ? attention.tokens : 0) {
  const Sequences& sequences = attention.sequences;
  for (int64_t b = 0; b < sequences.batch; ++b) {
    const int64_t first = sequences.cu_seqlens_q[b], count = sequences.queries(b);
    const int64_t length = sequences.keys(b), past = length - count;
    const bool tree = attention.tree_mask && count <= 32 * attention.tree_words;
    const auto left_edge = [&](int64_t depth) {
      return attention.window ? std::max<int64_t>(0, past + depth - attention.window + 1) : 0;
    };
    for (int64_t i = 0; i < count; ++i) {
      if (tree) {
        const int32_t* bits = attention.tree_mask + (first + i) * attention.tree_words;
        depths_[first + i] = bits_below(bits, i);
        const int64_t edge = left_edge(depths_[first + i]);
        masks_[first + i] = {
            .begin = std::min(edge, past),
            .dense_end = past,
            .end = past + i + 1,
            .tree_bits = bits,
            .depths = &depths_[first],
            .min_depth = edge - past,
        };
      } else {
        const int64_t end = attention.causal ? std::max<int64_t>(0, past + i + 1) : length;
        masks_[first + i] = {left_edge(i), end, end, nullptr, nullptr, 0};
      }
    }
  }
}

}  // namespace kvplug::cpu
