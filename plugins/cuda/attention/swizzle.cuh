// Rows in shared memory, arranged so that the same 16 bytes of eight neighbouring rows lie in different banks.
#pragma once

#include "ptx.cuh"

template <int kRowBytes>
struct Swizzled {
  // Pieces of 16 bytes are permuted within a span: the largest power of two, up to 128, that divides a row.
  static constexpr int kSpan = kRowBytes % 128 == 0 ? 128 : kRowBytes % 64 == 0 ? 64 : kRowBytes % 32 == 0 ? 32 : 16;
  static_assert(kRowBytes % 16 == 0);

  u32 offset;

  static INLINE constexpr u32 xor_mask(u32 row) { return row % 8 / (128 / kSpan) * 16; }
  static INLINE Swizzled at(u32 row, u32 byte) { return {row * kRowBytes + (byte ^ xor_mask(row))}; }

  // at(row + rows, byte + bytes), if neither sum carries within eight rows or a span. For constants it is one XOR.
  INLINE u32 plus(u32 rows, u32 bytes) const {
    return (offset ^ xor_mask(rows) ^ bytes % kSpan) + rows * kRowBytes + bytes / kSpan * kSpan;
  }
};
