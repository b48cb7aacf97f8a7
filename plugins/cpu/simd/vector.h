// Vectors of the instruction set that this file is being compiled for. Arithmetic uses the compiler's vector
// extensions; intrinsics appear only where they generate poor code.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(KVPLUG_AVX512) || defined(KVPLUG_AVX2)
#include <immintrin.h>
#elif defined(KVPLUG_NEON)
#include <arm_neon.h>
#endif

#define KVPLUG_INLINE inline __attribute__((always_inline))
// A hot loop nest: all of it inlined, and with the registers to itself.
#define KVPLUG_KERNEL __attribute__((noinline, flatten))
// Register tiles must be unrolled, or they live in memory.
#define KVPLUG_UNROLL _Pragma("GCC unroll 24")
#define KVPLUG_ROLLED _Pragma("GCC unroll 1")

namespace kvplug::cpu {
namespace {  // every build of these headers keeps its own copy

// KVPLUG_WIDE gives the portable build AVX-512's shapes, so that they can be tested on any CPU.
#if defined(KVPLUG_AVX512) || defined(KVPLUG_WIDE)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(KVPLUG_AVX2)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(KVPLUG_NEON)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
typedef uint16_t TwiceShorts __attribute__((vector_size(4 * kLanes)));
typedef int8_t TwiceBytes __attribute__((vector_size(2 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));
typedef uint32_t QuadWords __attribute__((vector_size(16)));

// Adding 1.5 * 2^23 to a float leaves the rounded integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4B400000;

template <class Vector>
KVPLUG_INLINE Vector read(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
KVPLUG_INLINE void write(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Keeps GCC from loading a value again for each use, and from reordering sums until they spill.
template <class Vector>
KVPLUG_INLINE Vector in_register(Vector x) {
#if defined(KVPLUG_AVX512) || defined(KVPLUG_AVX2)
  asm("" : "+v"(x));
#endif
  return x;
}

KVPLUG_INLINE Floats splat(float x) { return x - Floats{}; }
KVPLUG_INLINE Words splat_word(const void* from) { return Words{} + read<uint32_t>(from); }

// The same four floats in each 128-bit part.
KVPLUG_INLINE Floats splat_quad(const void* from) {
#if defined(KVPLUG_AVX512)
  return _mm512_broadcast_f32x4(read<__m128>(from));
#elif defined(KVPLUG_AVX2)
  return Floats(_mm256_broadcastsi128_si256(read<__m128i>(from)));
#else
  Quad parts[kLanes / 4];
  KVPLUG_UNROLL for (Quad& part : parts) part = read<Quad>(from);
  return read<Floats>(parts);
#endif
}

template <class T>
KVPLUG_INLINE constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
KVPLUG_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

// With a constant operand, GCC would compile the generic forms to a compare and a blend.
#if defined(KVPLUG_AVX512)
KVPLUG_INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
KVPLUG_INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
#elif defined(KVPLUG_AVX2)
KVPLUG_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
KVPLUG_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#endif

constexpr int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

// Combines the vector's 128-bit parts.
template <class Combine>
KVPLUG_INLINE Quad fold(Floats x, Combine combine) {
  Quad parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  Quad result = parts[0];
  KVPLUG_UNROLL for (int i = 1; i < kLanes / 4; ++i) result = combine(result, parts[i]);
  return result;
}

KVPLUG_INLINE Quad fold_sum(Floats x) {
#if defined(KVPLUG_AVX512)
  const __m256 half = _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#else
  return fold(x, [](Quad a, Quad b) { return a + b; });
#endif
}

KVPLUG_INLINE float lane_sum(Floats x) {
  const Quad q = fold_sum(x);
  return (q[0] + q[1]) + (q[2] + q[3]);
}

KVPLUG_INLINE float lane_max(Floats x) {
  const Quad q = fold(x, [](Quad a, Quad b) { return larger(a, b); });
  return larger(larger(q[0], q[1]), larger(q[2], q[3]));
}

// In each 128-bit part: {a0, a2, b0, b2} if Odd is 0, and {a1, a3, b1, b3} if it is 1.
template <int Odd>
KVPLUG_INLINE Floats alternate(Floats a, Floats b) {
#if defined(KVPLUG_AVX512)
  return _mm512_shuffle_ps(a, b, Odd ? 0xDD : 0x88);
#elif defined(KVPLUG_AVX2)
  return _mm256_shuffle_ps(a, b, Odd ? 0xDD : 0x88);
#else
  Floats picked{};
  KVPLUG_UNROLL for (int i = 0; i < kLanes; ++i) {
    const int from = i / 4 * 4 + i % 2 * 2 + Odd;
    picked[i] = i % 4 < 2 ? a[from] : b[from];  // under UBSan, GCC 12 miscompiles a subscript of `? :`
  }
  return picked;
#endif
}

// In each 128-bit part: {a0 + a1, a2 + a3, b0 + b1, b2 + b3}.
KVPLUG_INLINE Floats add_pairs(Floats a, Floats b) {
#if defined(KVPLUG_NEON)
  return Floats(vpaddq_f32(float32x4_t(a), float32x4_t(b)));
#else
  return alternate<0>(a, b) + alternate<1>(a, b);
#endif
}

// Element i combines the lanes of x[i].
template <class Combine>
KVPLUG_INLINE Quad fold_each(const Floats (&x)[4], Combine combine) {
  const auto pairs = [&](Floats a, Floats b) { return combine(alternate<0>(a, b), alternate<1>(a, b)); };
  return fold(pairs(pairs(x[0], x[1]), pairs(x[2], x[3])), combine);
}

KVPLUG_INLINE Quad lane_sums(const Floats (&x)[4]) {
  return fold_each(x, [](auto a, auto b) { return a + b; });
}

KVPLUG_INLINE Quad lane_maxima(const Floats (&x)[4]) {
  return fold_each(x, [](auto a, auto b) { return larger(a, b); });
}

// The i-th 128-bit part is read from `from + i * stride`.
KVPLUG_INLINE Floats gather_quads(const float* from, int64_t stride) {
  const auto part = [&](int i) { return read<Quad>(from + i * stride); };
#if defined(KVPLUG_AVX512)
  const Floats low = _mm512_insertf32x4(_mm512_castps128_ps512(part(0)), part(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(low, part(2), 2), part(3), 3);
#elif defined(KVPLUG_AVX2)
  return _mm256_set_m128(part(1), part(0));
#else
  Quad parts[kLanes / 4];
  KVPLUG_UNROLL for (int i = 0; i < kLanes / 4; ++i) parts[i] = part(i);
  return read<Floats>(parts);
#endif
}

// to[column][row] = from[row][column]
[[maybe_unused]] void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int rows,
                                int columns) {
  for (int r = 0; r < rows; r += kLanes) {
    int c = 0;
    for (; r + kLanes <= rows && c + 4 <= columns; c += 4) {
      Floats x[4];
      KVPLUG_UNROLL for (int i = 0; i < 4; ++i) x[i] = gather_quads(from + (r + i) * from_stride + c, 4 * from_stride);
      const Floats even[2] = {alternate<0>(x[0], x[1]), alternate<0>(x[2], x[3])};
      const Floats odd[2] = {alternate<1>(x[0], x[1]), alternate<1>(x[2], x[3])};
      const Floats y[4] = {alternate<0>(even[0], even[1]), alternate<0>(odd[0], odd[1]), alternate<1>(even[0], even[1]),
                           alternate<1>(odd[0], odd[1])};
      KVPLUG_UNROLL for (int i = 0; i < 4; ++i) write(to + (c + i) * to_stride + r, y[i]);
    }
    for (int row = r; row < smaller(r + kLanes, rows); ++row) {
      for (int column = c; column < columns; ++column) to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls visit with `count`, which is from 1 to Most, as a compile-time constant.
template <int Max, class Visit>
KVPLUG_INLINE void with_constant(int count, Visit&& visit) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, visit);
  }
  visit(Constant<Max>{});
}

}  // namespace
}  // namespace kvplug::cpu
