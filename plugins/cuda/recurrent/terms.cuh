// Tensor-core products of float32 values, each as a sum of bfloat16 terms. Every term adds 8 bits of precision.
#pragma once

#include "attention/mma.cuh"

// Takes the next term off a pair of values, and returns it.
INLINE u32 take_term(float& low, float& high) {
  const u32 pair = pack_pair<bfloat16>(low, high);
  low -= __uint_as_float(pair << 16);
  high -= __uint_as_float(pair & 0xffff0000);
  return pair;
}

// A lane's part of a 16 x 16 operand, largest term first.
template <int kCount>
struct Terms {
  u32 words[kCount][4];

  INLINE void set(int word, float low, float high) {
#pragma unroll
    for (int term = 0; term < kCount; ++term) words[term][word] = take_term(low, high);
  }

  // Returns one product's result as the left operand of the next.
  static INLINE Terms of(const Sums& sums) {
    Terms terms;
#pragma unroll
    for (int word = 0; word < 4; ++word)
      terms.set(word, sums[word / 2][word % 2 * 2], sums[word / 2][word % 2 * 2 + 1]);
    return terms;
  }
};

// Adds the products of terms that matter to a result of kPrecision terms, smallest first.
template <int kPrecision, int kLeft, int kRight>
INLINE void multiply_terms(Sums& sums, const Terms<kLeft>& left, const Terms<kRight>& right) {
#pragma unroll
  for (int order = kPrecision - 1; order >= 0; --order) {
#pragma unroll
    for (int i = 0; i < kLeft; ++i) {
      if (i <= order && order - i < kRight) multiply_add<bfloat16>(sums, left.words[i], right.words[order - i]);
    }
  }
}
