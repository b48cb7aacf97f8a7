// What decode and prefill both do to scores: cap, mask and exponentiate.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/convert.h"

namespace kvplug::cpu {
namespace {

constexpr float kMasked = -__builtin_inff();
// A running maximum starts finite, so that a masked score minus it is -inf and not NaN.
constexpr float kNoMaximum = -__FLT_MAX__;

// 2^x, to 2e-7, for x up to 127. Tiny results become 0, which keeps slow subnormals out of the next matmul.
KVPLUG_INLINE Floats exp2(Floats x) {
#if defined(KVPLUG_AVX512)
  const Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF);  // x - floor(x); scalef takes the floor itself
  const Floats power =
      ((((0.00186714449f * f + 0.00901699997f) * f + 0.055799935f) * f + 0.240164444f) * f + 0.693151295f) * f + 1.0f;
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-100), _CMP_NLT_UQ), power, x);
#else
  constexpr float rounder = 0x1.8p23f + 127;  // leaves round(x), biased like an exponent, in the low bits
  const Floats shifted = x + rounder, f = x - (shifted - rounder);
  const Floats power =
      ((((0.00132647272f * f + 0.00967151281f) * f + 0.0555073374f) * f + 0.240222421f) * f + 0.693146978f) * f + 1.0f;
  return Floats(~(x < -100.0f) & Ints(power * Floats(Words(shifted) << 23)));
#endif
}

// cap * tanh(score / cap)
KVPLUG_INLINE Floats soft_cap(Floats score, float cap) {
  const Floats x = score / cap, square = x * x;
  const Floats e = exp2(absolute(x) * -2.88539008f);
  const Floats far = Floats(Words(cap * (1.0f - e) / (1.0f + e)) | (Words(score) & 0x80000000));
  // Near 0, 1 - e cancels, and a large cap would magnify the error.
  const Floats series = (((62.0f / 2835 * square - 17.0f / 315) * square + 2.0f / 15) * square - 1.0f / 3) * square;
  return square < 0.09f ? score + score * series : far;
}

KVPLUG_INLINE void cap_scores(float* scores, int count, float cap) {
  if (cap == 0) return;
  for (int i = 0; i < count; i += kLanes) store(scores + i, soft_cap(load(scores + i), cap));
}

// Calls mask_key(key - first) for those of the keys [first, first + count) that a row does not see.
template <class Hide>
KVPLUG_INLINE void for_masked_keys(const RowMask& mask, int64_t first, int count, Hide mask_key) {
  const int64_t end = first + count;
  for (int64_t key = first; key < smaller(mask.begin, end); ++key) mask_key(int(key - first));
  for (int64_t key = larger(first, mask.dense_end); key < end; ++key) {
    const int64_t j = key - mask.dense_end;
    const bool shown = key < mask.end && (mask.tree_bits[j / 32] >> j % 32 & 1) && mask.depths[j] >= mask.min_depth;
    if (!shown) mask_key(int(key - first));
  }
}

KVPLUG_INLINE void fill(float* values, int64_t count, float value) {
  for (int64_t i = 0; i < count; ++i) values[i] = value;
}

}  // namespace
}  // namespace kvplug::cpu
