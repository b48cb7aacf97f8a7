// Loads and stores that convert between a stored type and float32.
#pragma once

#include "cpu/element_type.h"
#include "cpu/simd/vector.h"

namespace kvplug::cpu {
namespace {

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class Fp8 : uint8_t {};

KVPLUG_INLINE Words zero_extend(Shorts x) {
#if defined(KVPLUG_AVX512)
  return Words(_mm512_cvtepu16_epi32(__m256i(x)));
#elif defined(KVPLUG_AVX2)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

KVPLUG_INLINE Ints bytes_as_ints(const void* from) {
#if defined(KVPLUG_AVX512)
  return Ints(_mm512_cvtepi8_epi32(read<__m128i>(from)));
#elif defined(KVPLUG_AVX2)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
#else
  return __builtin_convertvector(read<Bytes>(from), Ints);
#endif
}

KVPLUG_INLINE Shorts bytes_as_shorts(const void* from) {
#if defined(KVPLUG_AVX512)
  return Shorts(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#elif defined(KVPLUG_AVX2)
  return Shorts(_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
#else
  return __builtin_convertvector(read<Bytes>(from), Shorts);
#endif
}

KVPLUG_INLINE Floats from_half(Shorts bits) {
#if defined(KVPLUG_AVX512)
  return _mm512_cvtph_ps(__m256i(bits));
#elif defined(KVPLUG_AVX2)
  return _mm256_cvtph_ps(__m128i(bits));
#else
  const Words wide = zero_extend(bits);
  const Ints magnitude = Ints(wide & 0x7FFF);
  const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7C00) & (112 << 23));
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return Floats(Words(magnitude < 0x400 ? subnormal : normal) | (wide & 0x8000) << 16);
#endif
}

// The bits of a magnitude in a smaller float format, rounded to nearest even, without regard to overflow.
template <int Mantissa, int Bias>
KVPLUG_INLINE Words shrink(Floats magnitude) {
  constexpr int dropped = 23 - Mantissa;
  constexpr uint32_t rebias = uint32_t(127 - Bias) << 23;
  const Words bits = Words(magnitude);
  const Words normal = (bits - rebias + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
  // The last bit of this float is worth the smallest subnormal, so the addition does the rounding.
  const Words aligner = Words{} + (rebias + (uint32_t(dropped + 1) << 23));
  const Words subnormal = Words(magnitude + Floats(aligner)) - aligner;
  return bits < rebias + (1u << 23) ? subnormal : normal;
}

KVPLUG_INLINE Floats absolute(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }

KVPLUG_INLINE Shorts to_half(Floats x) {
#if defined(KVPLUG_AVX512)
  return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(KVPLUG_AVX2)
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words magnitude = shrink<10, 15>(smaller(absolute(x), splat(65536)));
  return __builtin_convertvector((x == x ? magnitude : Words{} + 0x7E00) | (Words(x) >> 16 & 0x8000), Shorts);
#endif
}

KVPLUG_INLINE Floats load(const float* from) { return read<Floats>(from); }
KVPLUG_INLINE Floats load(const Half* from) { return from_half(read<Shorts>(from)); }
KVPLUG_INLINE Floats load(const BFloat* from) { return Floats(zero_extend(read<Shorts>(from)) << 16); }
KVPLUG_INLINE Floats load(const int8_t* from) { return __builtin_convertvector(bytes_as_ints(from), Floats); }

KVPLUG_INLINE Floats load(const Fp8* from) {
  // Shifted into a float16, an e4m3 value is 256 times too small. Only NaN carries into the top exponent bit.
  const Shorts bits = bytes_as_shorts(from) << 7 & 0xBF80;
  return from_half(bits | ((bits + 0x80) & 0x4000)) * 256.0f;
}

KVPLUG_INLINE void store(float* to, Floats x) { write(to, x); }
KVPLUG_INLINE void store(Half* to, Floats x) { write(to, to_half(x)); }

KVPLUG_INLINE void store(BFloat* to, Floats x) {
  const Words bits = Words(x);
  const Words rounded = x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
  write(to, __builtin_convertvector(rounded >> 16, Shorts));
}

KVPLUG_INLINE void store(int8_t* to, Floats x) {
  const Floats clamped = x == x ? smaller(larger(x, splat(-128)), splat(127)) : Floats{};
  // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
  write(to, __builtin_convertvector(Ints(clamped + 0x1.8p23f), Bytes));
}

KVPLUG_INLINE void store(Fp8* to, Floats x) {
  const Words magnitude = shrink<3, 7>(smaller(absolute(x), splat(448)));
  write(to, __builtin_convertvector((x == x ? magnitude : Words{} + 0x7F) | (Words(x) >> 24 & 0x80), Bytes));
}

// Fewer than kLanes elements; the other lanes are 0.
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

void widen(ElementType type, const void* stored, float* values, int64_t count) {
  with_type(type, [&]<class T>(T) {
    const auto* from = static_cast<const T*>(stored);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(values + i, load(from + i));
    if (i < count) store_first(values + i, load_first(from + i, count - i), count - i);
  });
}

void narrow(ElementType type, const float* values, void* stored, int64_t count, float scale) {
  with_type(type, [&]<class T>(T) {
    auto* to = static_cast<T*>(stored);
    // A true division: multiplying by the reciprocal rounds some values to the other side of a tie.
    const auto scaled = [&](Floats x) { return sizeof(T) == 1 ? x / scale : x; };
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store(to + i, scaled(load(values + i)));
    if (i < count) store_first(to + i, scaled(load_first(values + i, count - i)), count - i);
  });
}

}  // namespace
}  // namespace kvplug::cpu
