// A weight matrix: where the model stores it, and its packed panels.
#pragma once

#include "cpu/aligned_buffer.h"
#include "cpu/matmul/kernels.h"

namespace kvplug::cpu::matmul {

// Element (row, column) is at `offset + row * row_stride + column * column_stride`, counted in elements.
struct Stored {
  const uint8_t* data;  // null if the matrix has no such part
  int64_t type;         // ONNX's number
  int64_t offset, row_stride, column_stride;
};

// py_plugins/kvplug/ort/matrices.py declares the same structure, and checks that it stays within its buffers.
struct Source {
  int64_t inputs, outputs;
  Stored values;               // [inputs, outputs], with one stride of 1
  Stored scales, zero_points;  // [blocks, outputs]
  int64_t block_size;
  int64_t zero_point;  // if there are no zero_points
  int64_t is_exact;    // whether activations stay in float32 even if the values are integers
  char* packed;        // null if each panel is to be packed as it is used
};

class Matrix {
 public:
  explicit Matrix(const Source& source);

  int64_t inputs() const { return source_.inputs; }
  int64_t outputs() const { return source_.outputs; }
  int64_t panels() const { return (outputs() + kPanel - 1) / kPanel; }
  int64_t panel_bytes() const { return format_.blocks * format_.block_bytes; }
  const Format& format() const { return format_; }
  bool is_packed() const { return source_.packed; }
  bool takes_int8() const;

  void pack(int64_t panel, char* to) const;
  // Returns a packed panel. If the matrix is not packed, it is packed into `buffer`.
  const char* panel(int64_t index, AlignedBuffer& buffer) const;
  // Starts to fetch a panel, and returns how many bytes that is.
  int64_t prefetch(int64_t panel) const;

 private:
  Source source_;
  Format format_;
};

}  // namespace kvplug::cpu::matmul
