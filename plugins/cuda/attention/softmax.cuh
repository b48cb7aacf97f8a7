// The online softmax of a warp's rows, in tensor-core fragments.
#pragma once

#include "attention/finish.cuh"
#include "attention/mma.cuh"

// Calls visit(row block, lower or upper row) for each row that the lane has a part in.
template <int kRowBlocks, class Visit>
INLINE void for_each_row(Visit visit) {
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i) visit(i / 2, i % 2);
}

// Calls visit(element, column block, half of the block, which of the pair) for the lane's part of one row.
template <int kBlocks, class Visit>
INLINE void for_each_column(Sums (&blocks)[kBlocks], int lower, Visit visit) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) visit(blocks[i / 4][i / 2 % 2][2 * lower + i % 2], i / 4, i / 2 % 2, i % 2);
}

INLINE int fragment_row(int block, int lower) { return 16 * block + 8 * lower + lane_index() / 4; }

template <int kKeyBlocks>
INLINE void scale_row(Sums (&scores)[kKeyBlocks], int lower, float factor) {
  // __fmul_rn prevents an FMA with the subtraction of the maximum, whose remainder would overflow for a huge score.
  for_each_column(scores, lower, [&](float& score, int, int, int) { score = __fmul_rn(score, factor); });
}

template <int kRowBlocks, int kKeyBlocks>
INLINE void cap(Sums (&scores)[kRowBlocks][kKeyBlocks], const Params& p) {
  if (Op::OP != Op::XQAAttention || !p.softcap) return;
  for_each_row<kRowBlocks>([&](int block, int lower) {
    for_each_column(scores[block], lower, [&](float& score, int, int, int) { score = p.capped(score); });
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
  for_each_column(scores, lower, [&](float& score, int key_block, int half, int i) {
    if (!(own[key_block / 2] >> (key_block % 2 * 16 + 8 * half + i) & 1)) score = minus_infinity();
  });
}

// Converts a row of one matmul's accumulators into the left operand of the next.
template <class T>
INLINE void pack_row(u32 (&to)[4], const Sums& from, int lower) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    to[2 * half + lower] = pack_pair<T>(from[half][2 * lower], from[half][2 * lower + 1]);
  }
}

template <int kRowBlocks, int kValueBlocks>
struct OnlineSoftmax {
  using Corrections = float[kRowBlocks][2];

  float row_maxima[kRowBlocks][2];
  float sums[kRowBlocks][2];  // of this lane's columns only: lanes add theirs up once, at the end
  Sums outputs[kRowBlocks][kValueBlocks] = {};

  INLINE explicit OnlineSoftmax(float initial_sum) {
    for_each_row<kRowBlocks>([&](int block, int lower) {
      row_maxima[block][lower] = kLowestScore;
      sums[block][lower] = initial_sum;
    });
  }

  // Turns scores into weights of type T, and rescales what came before to match.
  template <class T, int kKeyBlocks>
  INLINE void update(Sums (&scores)[kRowBlocks][kKeyBlocks], u32 (&weights)[kRowBlocks][kKeyBlocks][4]) {
    Corrections corrections;
    for_each_row<kRowBlocks>([&](int block, int lower) {
      corrections[block][lower] = update_max<T>(scores[block], block, lower);
#pragma unroll
      for (int i = 0; i < kKeyBlocks; ++i) {
        exponentiate(scores[block][i], block, lower);
        pack_row<T>(weights[block][i], scores[block][i], lower);
      }
    });
    rescale(corrections);
  }

  // Updates a row's maximum, and returns the factor by which its outputs must be rescaled.
  template <class T, int kKeyBlocks>
  INLINE float update_max(Sums (&scores)[kKeyBlocks], int block, int lower) {
    float row_max = kLowestScore;
    for_each_column(scores, lower, [&](float score, int, int, int) { row_max = fmaxf(row_max, score); });
    row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 1));
    row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 2));
    // Weights that reach 2^15, not 1, use all of float16's range. The sum is scaled alike.
    row_max = fmaxf(row_maxima[block][lower], kSame<T, float16> ? __fadd_ru(row_max, -15) : row_max);
    const float correction = fast_exp2(row_maxima[block][lower] - row_max);
    row_maxima[block][lower] = row_max;
    sums[block][lower] *= correction;
    return correction;
  }

  // Turns a row of scores into weights, in place.
  INLINE void exponentiate(Sums& scores, int block, int lower) {
#pragma unroll
    for (auto& half : scores) {
      float &first = half[2 * lower], &second = half[2 * lower + 1];
      first = fast_exp2(first - row_maxima[block][lower]);
      second = fast_exp2(second - row_maxima[block][lower]);
      sums[block][lower] += first + second;
    }
  }

  INLINE void rescale(const Corrections& corrections) {
    bool has_grown = false;
    for_each_row<kRowBlocks>([&](int block, int lower) { has_grown |= corrections[block][lower] != 1; });
    // Far into a sequence, a new maximum is rare.
    if (!__any_sync(kAllLanes, has_grown)) return;
    for_each_row<kRowBlocks>([&](int block, int lower) {
      for_each_column(outputs[block], lower,
                      [&](float& output, int, int, int) { output *= corrections[block][lower]; });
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
    for_each_row<kRowBlocks>([&](int block, int lower) {
      const int row = first_row + fragment_row(block, lower);
      const float sum = row_sum(block, lower);
      if (lane_index() % 4 == 0 && first_block == 0) to.sums[row] = {row_maxima[block][lower], sum};
      const u32 first_output = shared_address(to.outputs + row * to.pitch + 16 * first_block);
#pragma unroll
      for (int i = 0; i < kValueBlocks; ++i) {
        Values::store_outputs(first_output + i * kStride * 16 * sizeof(float), outputs[block][i], lower);
      }
    });
  }
};
