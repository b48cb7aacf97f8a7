// Dot products with 4-bit weights by Winograd's inner product (1968), which trades half the multiplications for sums:
//
//   w0 * x0 + w1 * x1 = (w0 + x1) * (w1 + x0) - w0 * w1 - x0 * x1
//
// The last two terms depend on one side each, so a tile gets them ready-made. Zen has twice as many pipes that add as
// pipes that multiply. The integers are the same as those of the plain dot product.
//
// Here w0 and x0 are from the first half of a block, and w1 and x1 from the second. VNNI needs one factor unsigned, so
// w0 has an offset of 128, and x0 * x1 stands for x0 * (x1 + 128).
#pragma once

#include "cpu/matmul/simd/panels.h"

#if defined(KVPLUG_WINOGRAD)

namespace kvplug::cpu::matmul {
namespace {
namespace winograd {

constexpr int kPairs = kBlock / 8;  // of quads in a block
constexpr int kTermBytes = kPanel * sizeof(float);

// Writes a 4-bit panel as Values::winograd_int4, and returns its format.
KVPLUG_KERNEL Format widen(const Format format, const char* panel, char* to) {
  const Format wide = widened(format, Values::winograd_int4, kTermBytes);
  for (int64_t b = 0; b < format.blocks; ++b, panel += format.block_bytes, to += wide.block_bytes) {
    KVPLUG_UNROLL for (int column = 0; column < kHalf; column += kLanes) {
      Words terms[2] = {Words{} + kRounderBits, Words{} + kRounderBits};
      KVPLUG_UNROLL for (int quad = 0; quad < kPairs; ++quad) {
        Words first[2], second[2];
        load_quads<Values::int4>(panel, quad, column, first);
        load_quads<Values::int4>(panel, quad + kPairs, column, second);
        KVPLUG_UNROLL for (int i = 0; i < 2; ++i) {
          first[i] = add_bytes(first[i], Words{} + 0x78787878);    // an offset of 128 in place of 8
          second[i] = add_bytes(second[i], Words{} + 0xF8F8F8F8);  // and none
          terms[i] = add_dots(terms[i], first[i], second[i]);
        }
        store_quads(to, quad, column, first);
        store_quads(to, quad + kPairs, column, second);
      }
      store_quads(to + wide.block_bytes - kTermBytes, 0, column, terms);
    }
    copy_scales(format, panel, to + wide.scales_at);
  }
  return wide;
}

}  // namespace winograd

// Takes the place of the multiply_block in tiles.h.
template <int Rows>
KVPLUG_INLINE void multiply_block(ValuesOf<Values::winograd_int4>, const Format& format, const char* block, int column,
                                  const QuantisedBlock* x, Floats (&dots)[Rows][2]) {
  using namespace winograd;
  Words sums[Rows][2], terms[2];
  KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = splat_word(&x[r].winograd_start);
  KVPLUG_UNROLL for (int quad = 0; quad < kPairs; ++quad) {
    Words w0[2], w1[2];
    load_quads<Values::winograd_int4>(block, quad, column, w0);
    load_quads<Values::winograd_int4>(block, quad + kPairs, column, w1);
    KVPLUG_UNROLL for (int v = 0; v < 2; ++v) {
      w0[v] = in_register(w0[v]);
      w1[v] = in_register(w1[v]);
    }
    KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
      const Words x0 = in_register(splat_word(x[r].values + 4 * quad));
      const Words x1 = in_register(splat_word(x[r].values + 4 * (quad + kPairs)));
      KVPLUG_UNROLL for (int v = 0; v < 2; ++v) {
        sums[r][v] = add_dots(sums[r][v], add_bytes(w0[v], x1), add_bytes(w1[v], x0));
      }
    }
  }
  // Both started from kRounderBits, so one subtraction of floats also converts the integer.
  load_quads<Values::winograd_int4>(block + format.block_bytes - kTermBytes, 0, column, terms);
  KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
    KVPLUG_UNROLL for (int v = 0; v < 2; ++v) dots[r][v] = Floats(sums[r][v]) - Floats(terms[v]);
  }
}

}  // namespace
}  // namespace kvplug::cpu::matmul

#endif
