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

template <int kRowBlocks, int kValueBlocks>
struct RunningSoftmax {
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
    float decays[kRowBlocks][2];
    bool rose = false;
    each_row<kRowBlocks>([&](int block, int lower) {
      float top = kLowestScore;
      each_column(scores[block], lower, [&](float score, int, int, int) { top = fmaxf(top, score); });
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      // Weights that reach 2^15, not 1, use all of float16's range. The sum is scaled alike.
      top = fmaxf(tops[block][lower], kSame<T, float16> ? __fadd_ru(top, -15) : top);
      rose |= top > tops[block][lower];
      decays[block][lower] = fast_exp2(tops[block][lower] - top);
      tops[block][lower] = top;
      sums[block][lower] *= decays[block][lower];
#pragma unroll
      for (int i = 0; i < 2 * kKeyBlocks; ++i) {
        const float* pair = &scores[block][i / 2][i % 2][2 * lower];
        const float first = fast_exp2(pair[0] - top), second = fast_exp2(pair[1] - top);
        sums[block][lower] += first + second;
        weights[block][i / 2][i % 2 * 2 + lower] = pack_pair<T>(first, second);
      }
    });
    // Far into a sequence, a new maximum is rare.
    if (!__any_sync(kAllLanes, rose)) return;
    each_row<kRowBlocks>([&](int block, int lower) {
      each_column(outputs[block], lower, [&](float& output, int, int, int) { output *= decays[block][lower]; });
    });
  }

  // Stores the warp's rows from `first_row` on, which counts through all of `to`'s partial results. Its column
  // blocks are every kStride-th, from `first_block` on.
  template <class Values, int kStride>
  INLINE void store(const Partials& to, int first_row, int first_block) {
    each_row<kRowBlocks>([&](int block, int lower) {
      const int row = first_row + fragment_row(block, lower);
      float sum = sums[block][lower];
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (lane_index() % 4 == 0 && first_block == 0) to.sums[row] = {tops[block][lower], sum};
      const u32 first_output = shared_address(to.outputs + row * to.pitch + 16 * first_block);
#pragma unroll
      for (int i = 0; i < kValueBlocks; ++i) {
        Values::store_outputs(first_output + i * kStride * 16 * sizeof(float), outputs[block][i], lower);
      }
    });
  }
};
