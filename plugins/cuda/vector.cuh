// A short array of elements that is loaded and stored with the widest possible accesses.
#pragma once

#include "elements.cuh"

template <class T, int kCount>
struct Vector {
  static constexpr int kBytes = sizeof(T) * kCount;
  using Word = If<kCount == 1, T, If<kBytes == 4, u32, If<kBytes == 8, uint2, uint4>>>;
  static constexpr int kWords = kBytes / sizeof(Word);

  T elements[kCount];

  INLINE T& operator[](int i) { return elements[i]; }
  INLINE const T& operator[](int i) const { return elements[i]; }

  static INLINE Vector load(const T* from) {
    Word words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = reinterpret_cast<const Word*>(from)[i];
    Vector vector;
    memcpy(&vector, words, sizeof vector);
    return vector;
  }

  INLINE void store(T* to) const {
    Word words[kWords];
    memcpy(words, this, sizeof words);
#pragma unroll
    for (int i = 0; i < kWords; ++i) reinterpret_cast<Word*>(to)[i] = words[i];
  }
};

// Whether every address and every count of bytes is a multiple of 16.
template <class... Values>
INLINE bool vector_aligned(Values... values) {
  return (u64(values) | ...) % 16 == 0;
}
