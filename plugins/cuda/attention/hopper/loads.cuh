// Copying rows into wgmma's panels. Each warp of a warpgroup copies a run of the rows, four at a time. Eight lanes
// share a row, so that they cover whole cache lines.
#pragma once

#include "attention/hopper/wgmma.cuh"

template <class Rows, int kSize>
struct RowCopier {
  static constexpr int kRun = Rows::kRowCount / kGroupWarps, kSteps = kRun / 4;

  // Returns the row whose address this lane looks up. It is one of those that its group of eight lanes will copy.
  static INLINE int own_row() { return warp_index() * kRun + lane_index() % kSteps * 4 + lane_index() / 8; }

  // A row starts `index * pitch` bytes after `from`. If its index is negative it becomes zeros, as does the padding:
  // a weight of 0 does not stop NaN.
  template <class Index>
  static INLINE void copy(u8* tile, const void* from, u32 pitch, Index own_index) {
    const u32 own = lane_index() % 8 * 16;
    // Left to rearrange these sums, the compiler takes three times the instructions.
    u32 to[2] = {address(tile, 0, own), address(tile, 1, own)};
    u64 first = u64(from) + own;
    asm("" : "+r"(to[0]), "+r"(to[1]), "+l"(first));
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Index index = __shfl_sync(kAllLanes, own_index, step, 8);
      u64 source = first + (sizeof(Index) == 4 ? u64{u32(index)} : u64(index)) * pitch;
      asm("" : "+l"(source));
#pragma unroll
      for (int byte = 0; byte < Rows::kRowBytes; byte += 128) {
        if (byte + 128 > Rows::kRowBytes && byte + own >= Rows::kRowBytes) continue;
        const bool is_padding = byte + 128 > 2 * kSize && byte + own >= 2 * kSize;
        copy_or_zero(to[step % 2] + step / 2 * 1024 + byte / 128 * Rows::kPanelBytes, source + byte,
                     index < 0 || is_padding);
      }
    }
  }

  // Like `copy`, for rows that are not aligned to 16 bytes. Their indices count elements.
  static INLINE void copy_by_elements(u8* tile, const void* from, i64 own_index) {
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      const i64 index = __shfl_sync(kAllLanes, own_index, step, 8);
#pragma unroll 1
      for (u32 column = lane_index() % 8; 2 * column < Rows::kRowBytes; column += 8) {
        const u16 element = index >= 0 && column < kSize ? static_cast<const u16*>(from)[index + column] : 0;
        const u32 to = address(tile, step, column % 64 * 2) + column / 64 * Rows::kPanelBytes;
        asm volatile("st.shared.u16 [%0], %1;" ::"r"(to), "h"(element) : "memory");
      }
    }
  }

 private:
  static INLINE u32 address(u8* tile, u32 step, u32 byte) {
    return shared_address(tile) + Swizzled<128>::at(warp_index() * kRun + 4 * step + lane_index() / 8, byte).offset;
  }

  // A source that is ignored may lie anywhere, but must still be aligned.
  static INLINE void copy_or_zero(u32 to, u64 from, bool ignores_source) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(to),
                 "l"(from), "r"(u32{ignores_source})
                 : "memory");
  }
};
