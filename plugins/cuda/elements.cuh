// The element types, under their NumPy names, and conversions to and from float32.
#pragma once

#include "ptx.cuh"

using float32 = float;
using int8 = signed char;
struct float16 {
  u16 bits;
};
struct bfloat16 {
  u16 bits;
};
struct float8_e4m3fn {
  u8 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kCondition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, class Then, class Else>
using If = typename Choice<kCondition, Then, Else>::Type;

template <class T>
constexpr bool kQuantised = sizeof(T) == 1;

// Two of a word's four bytes, exactly, as a pair of float16.
template <class T, int kLow, int kHigh>
INLINE u32 widen_pair(u32 bytes) {
  u32 pair;
  if constexpr (kSame<T, int8>) {
    // As the low byte of 0x64__, x + 128 reads 1152 + x.
    pair = __byte_perm(bytes ^ 0x80808080, 0x64, 0x4040 | kHigh << 8 | kLow);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480));
  } else {
#if __CUDA_ARCH__ >= 890
    const u16 both = kHigh == kLow + 1 ? bytes >> 8 * kLow : __byte_perm(bytes, 0, kHigh << 4 | kLow);
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(both));
#else
    // In a float16's fields the bits are worth 1/256 of their value. Only NaN carries into the top exponent bit.
    const u32 high_bytes = __byte_perm(bytes, 0, 0x0404 | kHigh << 12 | kLow << 4);
    const u32 magnitude = high_bytes >> 1 & 0x3f803f80;
    pair = (high_bytes & 0x80008000) | magnitude | ((magnitude + 0x00800080) & 0x40004000);
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
#endif
  }
  return pair;
}

INLINE float to_float(float32 x) { return x; }
INLINE float to_float(int8 x) { return x; }
INLINE float to_float(bfloat16 x) { return __uint_as_float(u32{x.bits} << 16); }

INLINE float to_float(float16 x) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
  return value;
}

INLINE float to_float(float8_e4m3fn x) { return to_float(float16{u16(widen_pair<float8_e4m3fn, 0, 1>(x.bits))}); }

INLINE u8 float8_bits(float x) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  return pair;
#else
  const float magnitude = fminf(fabsf(x), 448.f);
  const u32 bits = __float_as_uint(magnitude);
  const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const u32 code = magnitude < 1.f / 64 ? __float2int_rn(magnitude * 512) : normal;
  return x != x ? 0x7f : code | (__float_as_uint(x) >> 24 & 0x80);
#endif
}

// Rounds to nearest even. The 8-bit types saturate.
template <class T>
INLINE T from_float(float x) {
  T stored;
  if constexpr (kSame<T, float16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored.bits) : "f"(x));
  } else if constexpr (kSame<T, bfloat16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored.bits) : "f"(x));
  } else if constexpr (kSame<T, float8_e4m3fn>) {
    stored.bits = float8_bits(x);
  } else if constexpr (kSame<T, int8>) {
    stored = max(-128, min(127, __float2int_rn(x)));
  } else {
    stored = x;
  }
  return stored;
}

// Returns an activation as a cache holds it.
template <class Cache, class Activation>
INLINE Cache stored_value(Activation x, float scale) {
  if constexpr (kQuantised<Cache>) return from_float<Cache>(to_float(x) / scale);
  if constexpr (kSame<Activation, Cache>) return reinterpret_cast<const Cache&>(x);
  return from_float<Cache>(to_float(x));
}

template <class T>
INLINE u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (kSame<T, float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}
