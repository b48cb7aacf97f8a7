#include "cpu/matmul/matrix.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

namespace kvplug::cpu::matmul {
namespace {

constexpr int64_t kUint8 = 2, kInt8 = 3, kUint4 = 21, kInt4 = 22;  // ONNX's numbers

bool has_nibbles(const Stored& stored) { return stored.type == kUint4 || stored.type == kInt4; }
bool is_signed(const Stored& stored) { return stored.type == kInt8 || stored.type == kInt4; }
// What packing adds to a signed value.
int offset_of(const Stored& stored) { return has_nibbles(stored) ? 8 : 128; }

int64_t index_of(const Stored& stored, int64_t row, int64_t column) {
  return stored.offset + row * stored.row_stride + column * stored.column_stride;
}

Values values_of(const Stored& stored) {
  if (has_nibbles(stored)) return Values::int4;
  if (stored.type == kUint8 || stored.type == kInt8) return Values::int8;
  const auto type = ElementType(stored.type);
  if (type == ElementType::float8_e4m3fn) return Values::fp8;
  if (type == ElementType::float16) return Values::float16;
  return type == ElementType::bfloat16 ? Values::bfloat16 : Values::float32;
}

bool is_integer(Values values) { return values == Values::int4 || values == Values::int8; }

Format format_of(const Source& source) {
  Format format{};
  format.values = values_of(source.values);
  format.blocks = (source.inputs + kBlock - 1) / kBlock;
  const int bits = format.values == Values::int4   ? 4
                   : format.values == Values::int8 ? 8
                                                   : 8 * int(element_bytes(ElementType(source.values.type)));
  format.scales_at = kBlock * kPanel * bits / 8;
  format.scale_type = source.scales.data ? ElementType(source.scales.type) : ElementType::float32;
  if (source.scales.data) {
    format.scale_rows = source.block_size >= source.inputs ? 1 : kBlock / std::gcd<int64_t>(kBlock, source.block_size);
  }
  const int centre = is_signed(source.values) ? 0 : offset_of(source.values);
  format.has_zero_points = is_integer(format.values) && (source.zero_points.data || source.zero_point != centre);
  format.zero_points_at = format.scales_at + format.scale_rows * kPanel * int(element_bytes(format.scale_type));
  format.block_bytes = format.zero_points_at + (format.has_zero_points ? format.scale_rows * kPanel * 2 : 0);
  return format;
}

uint8_t unsigned_value(const Stored& stored, int64_t index) {
  const uint8_t bits = has_nibbles(stored) ? stored.data[index / 2] >> index % 2 * 4 & 15 : stored.data[index];
  return is_signed(stored) ? bits ^ offset_of(stored) : bits;
}

// Reads up to 32 neighbouring integers, made unsigned, into a byte each.
void read_integers(const Stored& stored, int64_t first, int count, uint8_t* __restrict to) {
  const uint8_t flip = is_signed(stored) ? offset_of(stored) : 0;
  if (count == 32 && !has_nibbles(stored)) {
    const uint8_t* __restrict from = stored.data + first;
    for (int i = 0; i < 32; ++i) to[i] = from[i] ^ flip;
  } else if (count == 32 && first % 2 == 0) {
    const uint8_t* __restrict from = stored.data + first / 2;
    for (int i = 0; i < 16; ++i) {
      to[2 * i] = (from[i] & 15) ^ flip;
      to[2 * i + 1] = (from[i] >> 4) ^ flip;
    }
  } else {
    for (int i = 0; i < count; ++i) to[i] = unsigned_value(stored, first + i);
  }
}

// The part of a matrix that becomes one block of a panel.
struct Patch {
  int64_t row, column;
  int rows, columns;
};

void pack_integers(const Stored& stored, const Patch& patch, uint8_t* __restrict to) {
  alignas(64) uint8_t lines[32][32] = {}, quads[kBlock / 4][kPanel * 4];
  if (stored.column_stride == 1) {
    for (int r = 0; r < patch.rows; ++r) {
      read_integers(stored, index_of(stored, patch.row + r, patch.column), patch.columns, lines[r]);
    }
    for (int quad = 0; quad < kBlock / 4; ++quad) {
      for (int c = 0; c < kPanel; ++c) {
        for (int i = 0; i < 4; ++i) quads[quad][4 * c + i] = lines[4 * quad + i][c];
      }
    }
  } else {
    for (int c = 0; c < patch.columns; ++c) {
      read_integers(stored, index_of(stored, patch.row, patch.column + c), patch.rows, lines[c]);
    }
    for (int quad = 0; quad < kBlock / 4; ++quad) {
      for (int c = 0; c < kPanel; ++c) std::memcpy(&quads[quad][4 * c], &lines[c][4 * quad], 4);
    }
  }
  if (!has_nibbles(stored)) return void(std::memcpy(to, quads, sizeof quads));
  for (int quad = 0; quad < kBlock / 4; ++quad) {
    for (int i = 0; i < 64; ++i) to[quad * 64 + i] = uint8_t(quads[quad][i] | quads[quad][64 + i] << 4);
  }
}

// Copies a panel's part of one row, whose elements have the size of T. Zeros follow it.
template <class T>
void copy_row(const Stored& stored, int64_t row, const Patch& patch, char* to) {
  const uint8_t* from = stored.data + index_of(stored, row, patch.column) * sizeof(T);
  if (stored.column_stride == 1 && patch.columns == kPanel) return void(std::memcpy(to, from, kPanel * sizeof(T)));
  const int64_t stride = stored.column_stride * sizeof(T);
  T values[kPanel] = {};
  for (int c = 0; c < patch.columns; ++c) std::memcpy(values + c, from + c * stride, sizeof(T));
  std::memcpy(to, values, sizeof values);
}

template <class T>
void pack_floats(const Stored& stored, const Patch& patch, char* to) {
  constexpr int row_bytes = kPanel * sizeof(T);
  for (int r = 0; r < patch.rows; ++r) copy_row<T>(stored, patch.row + r, patch, to + r * row_bytes);
  std::memset(to + patch.rows * row_bytes, 0, (kBlock - patch.rows) * row_bytes);
}

void pack_bfloat16(const Stored& stored, const Patch& patch, char* to) {
  alignas(64) uint16_t plain[kBlock][kPanel];
  pack_floats<uint16_t>(stored, patch, reinterpret_cast<char*>(plain));
  for (int r = 0; r < kBlock; ++r) {
    uint32_t words[kPanel / 2];
    for (int c = 0; c < kPanel / 2; ++c) words[c] = plain[r][c] | uint32_t(plain[r][c + kPanel / 2]) << 16;
    std::memcpy(to + r * sizeof words, words, sizeof words);
  }
}

void pack_values(Values values, const Stored& stored, const Patch& patch, char* to) {
  if (is_integer(values)) return pack_integers(stored, patch, reinterpret_cast<uint8_t*>(to));
  if (values == Values::bfloat16) return pack_bfloat16(stored, patch, to);
  if (values == Values::float16) return pack_floats<uint16_t>(stored, patch, to);
  values == Values::fp8 ? pack_floats<uint8_t>(stored, patch, to) : pack_floats<uint32_t>(stored, patch, to);
}

// They are written less the values' offset. bfloat16 holds every such integer exactly.
void pack_zero_points(const Source& source, int64_t block, const Patch& patch, char* to) {
  const Stored& stored = source.zero_points;
  const int offset = offset_of(source.values);
  uint16_t row[kPanel] = {};
  for (int c = 0; c < patch.columns; ++c) {
    const int64_t zero_point = stored.data ? unsigned_value(stored, index_of(stored, block, patch.column + c))
                                           : source.zero_point + (is_signed(source.values) ? offset : 0);
    row[c] = uint16_t(std::bit_cast<uint32_t>(float(zero_point - offset)) >> 16);
  }
  std::memcpy(to, row, sizeof row);
}

}  // namespace

Matrix::Matrix(const Source& source) : source_(source), format_(format_of(source)) {}

bool Matrix::takes_int8() const { return is_integer(format_.values) && format_.scale_rows == 1 && !source_.is_exact; }

void Matrix::pack(int64_t panel, char* to) const {
  const int64_t scale_bytes = element_bytes(format_.scale_type);
  const int columns = int(std::min<int64_t>(kPanel, outputs() - panel * kPanel));
  for (int64_t row = 0; row < inputs(); row += kBlock, to += format_.block_bytes) {
    const Patch patch{row, panel * kPanel, int(std::min<int64_t>(kBlock, inputs() - row)), columns};
    pack_values(format_.values, source_.values, patch, to);
    for (int i = 0; i < format_.scale_rows; ++i) {
      const int64_t block = std::min(row + i * (kBlock / format_.scale_rows), inputs() - 1) / source_.block_size;
      const auto copy = scale_bytes == 2 ? copy_row<uint16_t> : copy_row<uint32_t>;
      copy(source_.scales, block, patch, to + format_.scales_at + i * kPanel * scale_bytes);
      if (format_.has_zero_points)
        pack_zero_points(source_, block, patch, to + format_.zero_points_at + i * kPanel * 2);
    }
  }
}

const char* Matrix::panel(int64_t index, AlignedBuffer& buffer) const {
  if (is_packed()) return source_.packed + index * panel_bytes();
  char* to = reinterpret_cast<char*>(buffer.reserve(panel_bytes() / sizeof(float)));
  pack(index, to);
  return to;
}

int64_t Matrix::prefetch(int64_t panel) const {
  const int64_t bytes = is_packed() ? panel_bytes() : 0;
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(source_.packed + panel * bytes + at, 0, 2);
  return bytes;
}

}  // namespace kvplug::cpu::matmul
