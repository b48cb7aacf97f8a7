// Dot products of quads of bytes. They are exact, so every instruction set gives the same integers.
#pragma once

#include "cpu/matmul/kernels.h"
#include "cpu/simd/convert.h"

namespace kvplug::cpu::matmul {
namespace {

#if defined(KVPLUG_DOT) && !defined(KVPLUG_NEON)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

// Without a dot product instruction, a block of 4-bit weights is summed in 16 bits, which it cannot overflow.
#if defined(KVPLUG_DOT)
constexpr bool kSumsInt4InShorts = false;
#else
constexpr bool kSumsInt4InShorts = true;
#endif

// A compiler may choose whether to fuse `a * b + c`, and choose differently for tiles of different heights.
KVPLUG_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(KVPLUG_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(KVPLUG_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(KVPLUG_NEON)
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

#if defined(KVPLUG_DOT)

KVPLUG_INLINE Words add_dots(Words sums, Words weights, Words activations) {
#if defined(KVPLUG_NEON)
  return Words(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(activations)));
#elif defined(KVPLUG_AVX512)
  // Not the intrinsics, around which GCC 12 copies the sums.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(activations));
  return sums;
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(activations));
  return sums;
#endif
}

KVPLUG_INLINE Words add_int4(Words sums, Words weights, Words x) { return add_dots(sums, weights, x); }
KVPLUG_INLINE Words add_int8(Words sums, Words weights, Words x) { return add_dots(sums, weights, x); }
KVPLUG_INLINE Ints int4_total(Words sums) { return Ints(sums); }

#else

// Adds the two signed halves of each lane.
KVPLUG_INLINE Words add_halves(Words x) {
#if defined(KVPLUG_AVX512)
  return Words(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1)));
#elif defined(KVPLUG_AVX2)
  return Words(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
#elif defined(KVPLUG_NEON)
  return Words(vpaddlq_s16(int16x8_t(x)));
#else
  return Words((Ints(x << 16) >> 16) + (Ints(x) >> 16));
#endif
}

// Multiplies bytes, and adds neighbouring products in 16 bits. x86 takes the weights as unsigned, and the rest as
// signed.
KVPLUG_INLINE Words pair_products(Words weights, Words x) {
#if defined(KVPLUG_AVX512)
  return Words(_mm512_maddubs_epi16(__m512i(weights), __m512i(x)));
#elif defined(KVPLUG_AVX2)
  return Words(_mm256_maddubs_epi16(__m256i(weights), __m256i(x)));
#elif defined(KVPLUG_NEON)
  const int8x16_t a = int8x16_t(weights), b = int8x16_t(x);
  return Words(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#else
  typedef int16_t Signed __attribute__((vector_size(sizeof(Words))));
  const auto even = [](Words bytes) { return TwiceShorts(Signed(TwiceShorts(bytes) << 8) >> 8); };
  const auto odd = [](Words bytes) { return TwiceShorts(Signed(bytes) >> 8); };
  return Words(even(weights) * even(x) + odd(weights) * odd(x));
#endif
}

KVPLUG_INLINE Words add_int4(Words sums, Words weights, Words x) {
  return in_register(Words(TwiceShorts(sums) + TwiceShorts(pair_products(weights, x))));
}

KVPLUG_INLINE Ints int4_total(Words sums) { return Ints(add_halves(sums)); }

// On x86 a weight's sign moves to the activation. With an offset instead, a pair of products could saturate.
KVPLUG_INLINE Words add_int8(Words sums, Words weights, Words x) {
#if defined(KVPLUG_AVX512)
  x = Words(_mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(weights)), __m512i{}, __m512i(x)));
  weights = Words(_mm512_abs_epi8(__m512i(weights)));
#elif defined(KVPLUG_AVX2)
  x = Words(_mm256_sign_epi8(__m256i(x), __m256i(weights)));
  weights = Words(_mm256_abs_epi8(__m256i(weights)));
#endif
  return in_register(sums + add_halves(pair_products(weights, x)));
}

#endif

// Packed 8-bit weights as add_int8 takes them: only VNNI keeps their offset.
KVPLUG_INLINE Words int8_operand(Words packed) { return kHasVnni ? packed : packed ^ 0x80808080; }

// What the dot products of blocks with these sums start from.
KVPLUG_INLINE QuadWords int4_start(QuadWords sums) {
  return kSumsInt4InShorts ? (-sums * 4 & 0xFFFF) * 0x10001 : -sums * 8;
}
KVPLUG_INLINE QuadWords int8_start(QuadWords sums) { return kHasVnni ? -sums * 128 : QuadWords{}; }

}  // namespace
}  // namespace kvplug::cpu::matmul
