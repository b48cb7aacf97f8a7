// Loads and stores that convert between a stored type and float32.
#pragma once

#include "cpu/element_type.h"
#include "cpu/simd/vector.h"

namespace kvplug::cpu {
namespace {

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class Fp8 : uint8_t {};

KVPLUG_INLINE Ints bytes_as_ints(const void* from) {
#if defined(KVPLUG_AVX512)
  return Ints(_mm512_cvtepi8_epi32(read<__m128i>(from)));
#elif defined(KVPLUG_AVX2)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
#elif defined(KVPLUG_NEON)
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from))))));
#else
  return __builtin_convertvector(read<Bytes>(from), Ints);
#endif
}

KVPLUG_INLINE Shorts bytes_as_shorts(const void* from) {
#if defined(KVPLUG_AVX512)
  return Shorts(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#elif defined(KVPLUG_AVX2)
  return Shorts(_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
#elif defined(KVPLUG_NEON)
  return Shorts(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from)))));
#else
  return __builtin_convertvector(read<Bytes>(from), Shorts);
#endif
}

KVPLUG_INLINE TwiceShorts bytes_as_twice_shorts(const void* from) {
#if defined(KVPLUG_AVX512)
  return TwiceShorts(_mm512_cvtepi8_epi16(read<__m256i>(from)));
#elif defined(KVPLUG_AVX2)
  return TwiceShorts(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#elif defined(KVPLUG_NEON)
  return TwiceShorts(vmovl_s8(read<int8x8_t>(from)));
#else
  return __builtin_convertvector(read<TwiceBytes>(from), TwiceShorts);
#endif
}

// The low half of each lane, whose high half is 0.
KVPLUG_INLINE Shorts low_shorts(Words x) {
#if defined(KVPLUG_AVX512)
  return Shorts(_mm512_cvtepi32_epi16(__m512i(x)));
#elif defined(KVPLUG_AVX2)
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
#else
  return __builtin_convertvector(x, Shorts);
#endif
}

KVPLUG_INLINE void store_low_bytes(void* to, Words x) {
#if defined(KVPLUG_AVX512)
  write(to, _mm512_cvtepi32_epi8(__m512i(x)));
#elif defined(KVPLUG_AVX2)
  const __m128i shorts = __m128i(low_shorts(x & 0xFF));
  write(to, _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
#else
  write(to, __builtin_convertvector(low_shorts(x & 0xFF), Bytes));
#endif
}

KVPLUG_INLINE Floats from_half(Shorts bits) {
#if defined(KVPLUG_AVX512)
  return _mm512_cvtph_ps(__m256i(bits));
#elif defined(KVPLUG_AVX2)
  return _mm256_cvtph_ps(__m128i(bits));
#elif defined(KVPLUG_NEON)
  return Floats(vcvt_f32_f16(float16x4_t(bits)));
#else
  const Words wide = __builtin_convertvector(bits, Words);
  const Ints magnitude = Ints(wide & 0x7FFF);
  const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7C00) & (112 << 23));
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return Floats(Words(magnitude < 0x400 ? subnormal : normal) | (wide & 0x8000) << 16);
#endif
}

// Rounds a magnitude to nearest even in a smaller float format, ignoring overflow. Only the low 16 bits of the result
// count.
template <int Mantissa, int Bias>
KVPLUG_INLINE Words round_to_format(Floats magnitude) {
  constexpr uint32_t dropped = 23 - Mantissa, min_exponent = 128 - Bias;
  const Words exponent = Words(larger(magnitude, Floats(Words{} + (min_exponent << 23)))) & 0x7F800000;
  // The last bit of this float is worth the result's, so the addition does the rounding. Its low bits change the bias.
  const Words aligner = exponent + ((dropped << 23) + uint16_t(-(min_exponent << Mantissa)));
  return Words(magnitude + Floats(aligner)) + (exponent >> dropped);
}

KVPLUG_INLINE Floats absolute(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }

KVPLUG_INLINE Shorts to_half(Floats x) {
#if defined(KVPLUG_AVX512)
  return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(KVPLUG_AVX2)
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(KVPLUG_NEON)
  return Shorts(vcvt_f16_f32(float32x4_t(x)));
#else
  const Words magnitude = round_to_format<10, 15>(smaller(absolute(x), splat(65536)));
  return __builtin_convertvector((x == x ? magnitude : Words{} + 0x7E00) | (Words(x) >> 16 & 0x8000), Shorts);
#endif
}

KVPLUG_INLINE Floats load(const float* from) { return read<Floats>(from); }
KVPLUG_INLINE Floats load(const Half* from) { return from_half(read<Shorts>(from)); }
KVPLUG_INLINE Floats load(const int8_t* from) { return __builtin_convertvector(bytes_as_ints(from), Floats); }

KVPLUG_INLINE Floats load(const BFloat* from) {
#if defined(KVPLUG_AVX512)
  constexpr Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  return Floats(
      _mm512_maskz_permutexvar_epi16(0xAAAAAAAA, __m512i(order), _mm512_castsi256_si512(read<__m256i>(from))));
#elif defined(KVPLUG_AVX2)
  // One shuffle would do, but a register tile leaves no register for its pattern.
  return Floats(Words(_mm256_cvtepu16_epi32(read<__m128i>(from))) << 16);
#elif defined(KVPLUG_NEON)
  return Floats(vshll_n_u16(read<uint16x4_t>(from), 16));
#else
  return Floats(__builtin_convertvector(read<Shorts>(from), Words) << 16);
#endif
}

constexpr float kFp8OverHalf = 256;

// Shifted into a float16, an e4m3 value is kFp8OverHalf times too small, and has a copy of its sign in the top exponent
// bit. That bit is to be set for NaN alone, which is the one value that carries into it.
template <class Vector>
KVPLUG_INLINE Vector small_halves(Vector sign_extended) {
  const Vector bits = sign_extended << 7;
  return bits ^ ((bits + 0x80) & 0x4000);
}

KVPLUG_INLINE Floats load(const Fp8* from) { return from_half(small_halves(bytes_as_shorts(from))) * kFp8OverHalf; }

// Converts fp8 to float16 values that are kFp8OverHalf times too small. `count` is a multiple of 16.
KVPLUG_INLINE void to_small_halves(const Fp8* from, Half* to, int64_t count) {
  int64_t i = 0;
  const auto convert = [&] {
    write(to + i, small_halves(bytes_as_twice_shorts(from + i)));
    i += 2 * kLanes;
  };
  while (i + 8 * kLanes <= count) {
    convert();
    convert();
    convert();
    convert();
  }
  KVPLUG_ROLLED while (i + 2 * kLanes <= count) convert();
  if (kLanes == 16 && i < count) write(to + i, small_halves(bytes_as_shorts(from + i)));
}

KVPLUG_INLINE void store(float* to, Floats x) { write(to, x); }
KVPLUG_INLINE void store(Half* to, Floats x) { write(to, to_half(x)); }

KVPLUG_INLINE void store(BFloat* to, Floats x) {
  const Words bits = Words(x);
  const Words rounded = x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
  write(to, low_shorts(rounded >> 16));
}

KVPLUG_INLINE void store(int8_t* to, Floats x) {
  const Floats clamped = x == x ? smaller(larger(x, splat(-128)), splat(127)) : Floats{};
  store_low_bytes(to, Words(clamped + kRounder));
}

KVPLUG_INLINE void store(Fp8* to, Floats x) {
  const Words magnitude = round_to_format<3, 7>(smaller(absolute(x), splat(448)));
  // NaN has become 448, whose code is one less than its own.
  store_low_bytes(to, (magnitude - Words(x != x)) | (Words(x) >> 24 & 0x80));
}

// Loads fewer than kLanes elements. The other lanes are 0.
template <class T>
KVPLUG_INLINE Floats load_first(const T* from, int64_t count) {
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
KVPLUG_INLINE void store_first(T* to, Floats x, int64_t count) {
  T padded[kLanes];
  store(padded, x);
  std::memcpy(to, padded, count * sizeof(T));
}

// Calls visit with a value of the C++ type that stands for `type`.
template <class Visit>
KVPLUG_INLINE void with_type(ElementType type, Visit&& visit) {
  if (type == ElementType::float16) return visit(Half{});
  if (type == ElementType::bfloat16) return visit(BFloat{});
  if (type == ElementType::int8) return visit(int8_t{});
  if (type == ElementType::float8_e4m3fn) return visit(Fp8{});
  visit(float{});
}

}  // namespace
}  // namespace kvplug::cpu
