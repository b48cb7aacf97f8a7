// Attributes that several ops have. kvplug/cuda/plans/attributes.py fills them in.
#pragma once

#include "vector.cuh"

// Where `[tokens, heads, size]` lies in a buffer, in elements.
struct Placement {
  i64 offset, token_stride, head_stride;

  template <class T>
  INLINE const T* row(const T* buffer, int token, int head) const {
    return buffer + offset + token * token_stride + head * head_stride;
  }

  template <class T>
  INLINE bool rows_are_aligned(const T* buffer) const {
    return vector_aligned(buffer + offset, token_stride * sizeof(T), head_stride * sizeof(T));
  }
};

// Lists with a value for each head. They travel in the launch's arguments, so that a plan owns no device memory.
struct HeadValues {
  struct List {
    int start, step;
  };
  List k_scales, v_scales, sinks;
  float values[768];

  INLINE float at(List list, int head) const { return values[list.start + list.step * head]; }
};
