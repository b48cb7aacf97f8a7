// The outer product, from which every matmul here is built.
#pragma once

#include "cpu/simd/convert.h"

namespace kvplug::cpu {
namespace {

// Two bfloat16 values in the place of a float.
enum class Pair : uint32_t {};

// Two int16 values in the place of a float. Their sums are int32, in the place of a float too.
enum class ShortPair : uint32_t {};

KVPLUG_INLINE Floats load(const Pair* from) { return read<Floats>(from); }

// What an element of type T is when a pass is paired.
#if defined(KVPLUG_AVX512) || defined(KVPLUG_WIDE)
template <class T>
using PairOr = std::conditional_t<std::is_same_v<T, float>, Pair, T>;
#else
template <class T>
using PairOr = T;
#endif

// These load short pairs with integer instructions. What a float load brings is slower to add on Zen 4.
KVPLUG_INLINE Floats load_shorts(const float* from) { return Floats(in_register(read<Words>(from))); }
KVPLUG_INLINE Floats splat_shorts(const float* from) { return Floats(in_register(splat_word(from))); }

// In each lane, sum + a.high * b.high + a.low * b.low.
KVPLUG_INLINE Floats add_pair_products(Floats sum, Floats a, Floats b) {
#if defined(KVPLUG_AVX512)
  // Not the intrinsic: its compiler flag would allow the extension in code that every AVX-512 CPU runs.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  // The instruction as Intel's manual defines it, for tests: two rounded steps, the high halves first, and with every
  // subnormal taken as 0. The products are exact, so fusing them would change nothing.
  const auto flushed = [](Words x) { return Floats((x & 0x7F800000) == 0 ? x & 0x80000000 : x); };
  const auto step = [&](Words x, Words y) { sum = flushed(Words(flushed(Words(sum)) + flushed(x) * flushed(y))); };
  step(Words(a) & 0xFFFF0000, Words(b) & 0xFFFF0000);
  step(Words(a) << 16, Words(b) << 16);
  return sum;
#endif
}

KVPLUG_INLINE Floats add_short_products(Floats sum, Floats a, Floats b) {
#if defined(KVPLUG_AVX512)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(KVPLUG_AVX2)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  const auto low = [](Floats x) { return Ints(Words(x) << 16) >> 16; };
  return Floats(Words(sum) + Words(low(a) * low(b)) + Words((Ints(a) >> 16) * (Ints(b) >> 16)));
#endif
}

template <class T>
KVPLUG_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  if constexpr (std::is_same_v<T, ShortPair>) {
    sum = add_short_products(sum, a, b);
  } else {
    sum = std::is_same_v<T, Pair> ? add_pair_products(sum, a, b) : sum + a * b;
  }
}

// sums[i][j] += left(i) * right(j). The shorter side stays in registers, while the longer one streams through a single
// register.
template <class T, int M, int N, class Left, class Right>
KVPLUG_INLINE void outer_product(Floats (&sums)[M][N], Left left, Right right) {
  constexpr bool holds_left = M < N;
  Floats held[holds_left ? M : N];
  KVPLUG_UNROLL for (int h = 0; h < (holds_left ? M : N); ++h) held[h] = in_register(holds_left ? left(h) : right(h));
  KVPLUG_UNROLL for (int p = 0; p < (holds_left ? N : M); ++p) {
    const Floats passing = in_register(holds_left ? right(p) : left(p));
    KVPLUG_UNROLL for (int h = 0; h < (holds_left ? M : N); ++h) {
      accumulate<T>(holds_left ? sums[h][p] : sums[p][h], held[h], passing);
    }
  }
}

}  // namespace
}  // namespace kvplug::cpu
