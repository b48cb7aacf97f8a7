// Stored elements as operands of tensor cores, with no rounding.
//
// An integer or an fp8 value fits in either 16-bit type. A float that does not fit is a sum of bfloat16 terms: three
// for float32, and two for float16.
#pragma once

#include "matmul/runs.cuh"

template <class Operand, class T>
constexpr int kTerms = kScaled<T> || kSame<T, Operand> ? 1 : kBits<T> / 16 + 1;

// Each word is one term of two elements.
template <class Operand, class T>
using Terms = Vector<u32, kTerms<Operand, T>>;

// Returns a word with one element at the start of each half.
INLINE u32 joined(Field low, Field high) {
  const auto half = [](int byte) { return byte | (byte | 1) << 4; };
  return __byte_perm(low.word, high.word, half(low.byte) | half(4 + high.byte) << 8);
}

template <int kCount>
INLINE Vector<u32, kCount> bfloat16_terms(float low, float high) {
  Vector<u32, kCount> terms;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    terms[i] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
    low -= __uint_as_float(__float_as_uint(low) & 0xffff0000);
    high -= __uint_as_float(__float_as_uint(high) & 0xffff0000);
  }
  return terms;
}

// Subtracts two pairs of integers. In the low bits of 1024 in float16, or of 128 in bfloat16, each counts in ones.
template <class Float, class T>
INLINE u32 difference(u32 pair, u32 zero_points) {
  constexpr u32 kMask = 0x10001 * ((1 << kBits<T>)-1);
  constexpr u32 kBias = 0x10001 * ((kSame<Float, float16> ? 0x6400 : 0x4300) | kSignedInteger<T> << (kBits<T> - 1));
  pair = (pair & kMask) ^ kBias;
  zero_points = (zero_points & kMask) ^ kBias;
  if constexpr (kSame<Float, float16>) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(zero_points));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(pair) : "r"(zero_points), "r"(0xbf80bf80));  // sm_80 has no sub
  }
  return pair;
}

// Returns the terms of two elements. `zero_point` is subtracted from both if they are integers.
template <class Operand, class T>
INLINE Terms<Operand, T> terms_of(Field low, Field high, Field zero_point = {}) {
  if constexpr (kSame<T, float32>) {
    return bfloat16_terms<3>(__uint_as_float(low.word), __uint_as_float(high.word));
  } else if constexpr (kSame<T, Operand>) {
    return {joined(low, high)};
  } else {
    const u32 zero_points = joined(zero_point, zero_point);
    u32 pair = joined(low, high);
    if constexpr (kBits<T> == 4) return {difference<Operand, T>(pair, zero_points)};
    if constexpr (kSame<T, float8_e4m3fn>) {
      pair = widen_pair<T, 0, 2>(pair);
    } else if constexpr (kBits<T> == 8) {
      pair = difference<float16, T>(pair, zero_points);
    }
    if constexpr (kSame<Operand, float16>) return {pair};
    return bfloat16_terms<kTerms<Operand, T>>(element_value<float16>(pair), element_value<float16>(pair >> 16));
  }
}

// Adds the product of 16 x 16 and 16 x 8 values.
template <class Operand>
INLINE void multiply_add(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (kSame<Operand, float16>) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
#undef MMA
}
