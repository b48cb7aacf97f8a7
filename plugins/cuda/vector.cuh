// A short array of elements that is loaded and stored with the widest possible accesses.
#pragma once

#include "ptx.cuh"

template <class T, int kBytes>
struct WordOf {
  using Type = uint4;
};
template <class T>
struct WordOf<T, sizeof(T)> {
  using Type = T;
};
template <class T>
struct WordOf<T, 8> {
  using Type = uint2;
};

template <class T, int kCount>
struct Vector {
  using Word = typename WordOf<T, sizeof(T) * kCount>::Type;
  static constexpr int kWords = sizeof(T) * kCount / sizeof(Word);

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
