// Eight elements of an array in its stored type, which may have fewer bits than a byte.
#pragma once

#include "elements.cuh"
#include "vector.cuh"

using uint8 = u8;
// Two to a byte, the first in the low bits. CUDA's own int4 and uint4 are vectors.
struct packed_int4;
struct packed_uint4;

template <class T>
constexpr int kBits = 8 * sizeof(T);
template <>
constexpr int kBits<packed_int4> = 4;
template <>
constexpr int kBits<packed_uint4> = 4;

template <class T>
constexpr bool kScaled = kBits<T> <= 8;
template <class T>
constexpr bool kSignedInteger = kSame<T, packed_int4> || kSame<T, int8>;

constexpr int kRun = 8;

// Returns an element's bits.
template <class T>
INLINE u32 load_element(const void* array, i64 index) {
  if constexpr (kBits<T> == 4) return static_cast<const u8*>(array)[index >> 1] >> 4 * (index & 1) & 15;
  return static_cast<const If<kBits<T> <= 8, u8, If<kBits<T> == 16, u16, u32>>*>(array)[index];
}

// Returns the value of the element in the low bits.
template <class T>
INLINE float element_value(u32 bits) {
  if constexpr (kSame<T, float32>) {
    return __uint_as_float(bits);
  } else if constexpr (kBits<T> == 16) {
    return to_float(T{u16(bits)});
  } else if constexpr (kSame<T, float8_e4m3fn>) {
    return to_float(T{u8(bits)});
  } else {
    constexpr int kSpare = 32 - kBits<T>;
    return If<kSignedInteger<T>, int, u32>(bits << kSpare) >> kSpare;
  }
}

// An element that starts at this byte of a word.
struct Field {
  u32 word;
  int byte;
};

template <class T>
struct Run {
  static constexpr int kWords = kRun * kBits<T> / 32;

  Vector<u32, kWords> words;

  // Loads the first `count` of the elements that are `stride` apart, one at a time. The others have no bit set.
  static INLINE Run gather(const void* array, i64 first, i64 stride, int count) {
    Run run{};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) run.words[i * kBits<T> / 32] |= load_element<T>(array, first + i * stride) << i * kBits<T> % 32;
    }
    return run;
  }

  // The same for neighbours. If kAligned, `first` is a multiple of kRun, and `count` takes all or none.
  template <bool kAligned>
  static INLINE Run load(const void* array, i64 first, int count) {
    if constexpr (!kAligned) return gather(array, first, 1, count);
    Run run{};
    if (count > 0) run.words = run.words.load(static_cast<const u32*>(array) + (first >> 3) * kWords);
    return run;
  }

  // Loads the first `rows` of kRun runs, which are `pitch` apart.
  template <bool kAligned>
  static INLINE void load_patch(Run (&patch)[kRun], const void* array, i64 first, u32 pitch, int rows, int count) {
    const u32* words = static_cast<const u32*>(array) + (first >> 3) * kWords;
#pragma unroll
    for (int i = 0; i < kRun; ++i, words += pitch / kRun * kWords, first += pitch) {
      const int own = i < rows ? count : 0;
      patch[i] = kAligned ? load<true>(words, 0, own) : gather(array, first, 1, own);
    }
  }

  INLINE Field field(int i) const { return {words[i * kBits<T> / 32] >> i * kBits<T> % 8, i * kBits<T> / 8 % 4}; }
  INLINE float value(int i) const { return element_value<T>(words[i * kBits<T> / 32] >> i * kBits<T> % 32); }
};
