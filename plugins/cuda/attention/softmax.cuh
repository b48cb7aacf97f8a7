// The running softmax of a warp's rows, in tensor-core fragments.
#pragma once

#include "attention/finish.cuh"
#include "attention/mma.cuh"

// Calls visit(row block, lower or upper row) for each row that the lane has a part in.
template <int kRowBlocks, class Visit>
INLINE void each_row(Visit visit) {
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i) visit(i / 2, i % 2);
}

// Calls visit(element, column block, half of the block, which of the pair) for the lane's part of one row.
template <int kBlocks, class Visit>
INLINE void each_column(Sums (&blocks)[kBlocks], int lower, Visit visit) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) visit(blocks[i / 4][i / 2 % 2][2 * lower + i % 2], i / 4, i / 2 % 2, i % 2);
}

INLINE int fragment_row(int block, int lower) { return 16 * block + 8 * lower + lane_index() / 4; }

template <int kKeyBlocks>
INLINE void scale_row(Sums (&scores)[kKeyBlocks], int lower, float factor) {
  // Fused into the subtraction of the maximum, the product of a huge score would leave a remainder that overflows.
  each_column(scores, lower, [&](float& score, int, int, int) { score = __fmul_rn(score, factor); });
}

template <int kRowBlocks, int kKeyBlocks>
INLINE void cap(Sums (&scores)[kRowBlocks][kKeyBlocks], const Params& p) {
  if (Op::OP != Op::XQAAttention || !p.softcap) return;
  each_row<kRowBlocks>([&](int block, int lower) {
    each_column(scores[block], lower, [&](float& score, int, int, int) { score = p.capped(score); });
  });
}

INLINE bool needs_mask(const Tile& tile, int first_key, int count) {
  return first_key < tile.seen_by_all.begin || first_key + count > tile.seen_by_all.end;
}

// Bit i of `visible` is whether the row sees the i-th of these keys.
template <int kKeyBlocks, int kWords>
INLINE void mask_row(Sums (&scores)[kKeyBlocks], int lower, const u32 (&visible)[kWords]) {
  u32 own[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) own[i] = visible[i] >> lane_index() % 4 * 2;
  each_column(scores, lower, [&](float& score, int key_block, int half, int i) {
    if (!(own[key_block / 2] >> (key_block % 2 * 16 + 8 * half + i) & 1)) score = minus_infinity();
  });
}

// From a product's sums to the next one's left operand.
template <class T>
INLINE void pack_row(u32 (&to)[4], const Sums& from, int lower) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    to[2 * half + lower] = pack_pair<T>(from[half][2 * lower], from[half][2 * lower + 1]);
  }
}

template <int kRowBlocks, int kValueBlocks>
struct RunningSoftmax {
  using Decays = float[kRowBlocks][2];

  float tops[kRowBlocks][2];
  float sums[kRowBlocks][2];  // of this lane's columns only: lanes add theirs up once, at the end
  Sums outputs[kRowBlocks][kValueBlocks] = {};

  INLINE explicit RunningSoftmax(float first_sum) {
    each_row<kRowBlocks>(
        [&](int block, int lower) { tops[block][lower] = kLowestScore, sums[block][lower] = first_sum; });
  }

  // Turns scores into weights of type T, and rescales what came before to match.
  template <class T, int kKeyBlocks>
  INLINE void weigh(Sums (&scores)[kRowBlocks][kKeyBlocks], u32 (&weights)[kRowBlocks][kKeyBlocks][4]) {
    Decays decays;
    each_row<kRowBlocks>([&](int block, int lower) {
      decays[block][lower] = raise_top<T>(scores[block], block, lower);
#pragma unroll
      for (int i = 0; i < kKeyBlocks; ++i) {
        exponentiate(scores[block][i], block, lower);
        pack_row<T>(weights[block][i], scores[block][i], lower);
      }
    });
    rescale(decays);
  }

  // Takes in a row's new maximum, and returns the factor that its outputs now need.
  template <class T, int kKeyBlocks>
  INLINE float raise_top(Sums (&scores)[kKeyBlocks], int block, int lower) {
    float top = kLowestScore;
    each_column(scores, lower, [&](float score, int, int, int) { top = fmaxf(top, score); });
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
    // Weights that reach 2^15, not 1, use all of float16's range. The sum is scaled alike.
    top = fmaxf(tops[block][lower], kSame<T, float16> ? __fadd_ru(top, -15) : top);
    const float decay = fast_exp2(tops[block][lower] - top);
    tops[block][lower] = top;
    sums[block][lower] *= decay;
    return decay;
  }

  // Turns a row of scores into weights, in place.
  INLINE void exponentiate(Sums& scores, int block, int lower) {
#pragma unroll
    for (auto& half : scores) {
      float &first = half[2 * lower], &second = half[2 * lower + 1];
      first = fast_exp2(first - tops[block][lower]), second = fast_exp2(second - tops[block][lower]);
      sums[block][lower] += first + second;
    }
  }

  INLINE void rescale(const Decays& decays) {
    bool rose = false;
    each_row<kRowBlocks>([&](int block, int lower) { rose |= decays[block][lower] != 1; });
    // Far into a sequence, a new maximum is rare.
    if (!__any_sync(kAllLanes, rose)) return;
    each_row<kRowBlocks>([&](int block, int lower) {
      each_column(outputs[block], lower, [&](float& output, int, int, int) { output *= decays[block][lower]; });
    });
  }

  INLINE float row_sum(int block, int lower) const {
    const float sum = sums[block][lower] + __shfl_xor_sync(kAllLanes, sums[block][lower], 1);
    return sum + __shfl_xor_sync(kAllLanes, sum, 2);
  }

  // Stores the warp's rows from `first_row` on, which counts through all of `to`'s partial results. Its column
  // blocks are every kStride-th, from `first_block` on.
  template <class Values, int kStride>
  INLINE void store(const Partials& to, int first_row, int first_block) {
    each_row<kRowBlocks>([&](int block, int lower) {
      const int row = first_row + fragment_row(block, lower);
      const float sum = row_sum(block, lower);
      if (lane_index() % 4 == 0 && first_block == 0) to.sums[row] = {tops[block][lower], sum};
      const u32 first_output = shared_address(to.outputs + row * to.pitch + 16 * first_block);
#pragma unroll
      for (int i = 0; i < kValueBlocks; ++i) {
        Values::store_outputs(first_output + i * kStride * 16 * sizeof(float), outputs[block][i], lower);
      }
    });
  }
};
