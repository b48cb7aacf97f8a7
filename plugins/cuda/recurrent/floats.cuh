// Neighbouring elements of any type, as float32.
#pragma once

#include "elements.cuh"
#include "vector.cuh"

template <int kCount>
INLINE Vector<float, kCount> repeated(float value) {
  Vector<float, kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = value;
  return values;
}

template <int kCount, class T>
INLINE Vector<float, kCount> load_floats(const T* from) {
  const auto stored = Vector<T, kCount>::load(from);
  Vector<float, kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = to_float(stored[i]);
  return values;
}

template <int kCount, class T>
INLINE void store_floats(const Vector<float, kCount>& values, T* to) {
  Vector<T, kCount> stored;
#pragma unroll
  for (int i = 0; i < kCount; ++i) stored[i] = from_float<T>(values[i]);
  stored.store(to);
}

// In assembly, because the compiler splits some of these into stores of single elements.
template <int kCount>
INLINE void store_state(const Vector<float, kCount>& values, float* to) {
  if constexpr (kCount == 4) {
    asm volatile("st.global.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(values[0]), "f"(values[1]), "f"(values[2]),
                 "f"(values[3])
                 : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile("st.global.v2.f32 [%0], {%1,%2};" ::"l"(to), "f"(values[0]), "f"(values[1]) : "memory");
  } else {
    *to = values[0];
  }
}
