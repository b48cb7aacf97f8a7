// A register tile in int16 by Winograd's inner product (1968), which trades multiplications for sums:
//
//   x0 * y0 + x1 * y1 = (y0 + x1) * (y1 + x0) - x0 * x1 - y0 * y1
//
// The last two terms depend on one side each, so a tile gets them ready-made. The sum of two values must fit int16. The
// int32 totals may wrap around, and still end at the integers of the plain tile.
//
// A word holds two values. Words i and i + words / 3 make a pair, and the last third is multiplied plainly. Zen has
// twice as many pipes that add as pipes that multiply, and that share keeps all of them busy.
#pragma once

#include "cpu/simd/prefill_panel.h"

namespace kvplug::cpu {
namespace {
namespace prefill::winograd {

KVPLUG_INLINE Floats add_shorts(Floats a, Floats b) { return Floats(TwiceShorts(a) + TwiceShorts(b)); }

// Returns the products within the pairs of one side, for a vector of rows whose words are `stride` apart.
KVPLUG_INLINE Words terms_across(const float* rows, int64_t stride, int words) {
  Floats terms = {};
  for (int i = 0, pairs = words / 3; i < pairs; ++i) {
    terms = add_short_products(terms, load(rows + i * stride), load(rows + (pairs + i) * stride));
  }
  return Words(terms);
}

// The same for one row whose words are neighbours. It reads up to a vector past the pairs.
KVPLUG_INLINE uint32_t term_along(const float* row, int words) {
  Ints lanes;
  KVPLUG_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  Floats terms = {};
  for (int i = 0, pairs = words / 3; i < pairs; i += kLanes) {
    terms = add_short_products(terms, Floats(Ints(load(row + i)) & (lanes < pairs - i)), load(row + pairs + i));
  }
  const QuadWords parts = QuadWords(fold(terms, [](Quad a, Quad b) { return Quad(QuadWords(a) + QuadWords(b)); }));
  return parts[0] + parts[1] + parts[2] + parts[3];
}

// A whole panel as one side of the products, with its terms.
class PanelSide {
 public:
  static constexpr int kStrip = 4, kWidth = kVectors;

  KVPLUG_INLINE PanelSide(const float* panel, int words) : panel_(panel), words_(words) {
    KVPLUG_UNROLL for (int v = 0; v < kVectors; ++v) negated_terms_[v] =
        -terms_across(panel + v * kLanes, kPanel, words);
  }

  // Like prefill::multiply, but sets the tile. `terms[s * across]` is the term of the scalars' row s.
  KVPLUG_INLINE void multiply(Floats (&tile)[kStrip][kVectors], const float* scalars, const float* terms,
                              int64_t across, int64_t along) const {
    KVPLUG_UNROLL for (int s = 0; s < kStrip; ++s) {
      KVPLUG_UNROLL for (int v = 0; v < kVectors; ++v) {
        tile[s][v] = Floats(negated_terms_[v] - read<uint32_t>(terms + s * across));
      }
    }
    const int pairs = words_ / 3;
    const int64_t scalar_third = pairs * along, panel_third = pairs * kPanel;
    const float* panel = panel_;
    KVPLUG_ROLLED for (int i = 0; i < pairs; ++i, scalars += along, panel += kPanel) {
      add_pair(tile, scalars, scalars + scalar_third, across, panel, panel + panel_third);
      prefill::multiply<ShortPair>(tile, scalars + 2 * scalar_third, across, along, panel + 2 * panel_third, 1);
    }
    prefill::multiply<ShortPair>(tile, scalars + 2 * scalar_third, across, along, panel + 2 * panel_third, words_ % 3);
  }

 private:
  static KVPLUG_INLINE void add_pair(Floats (&tile)[kStrip][kVectors], const float* x0, const float* x1, int64_t across,
                                     const float* y0, const float* y1) {
    Floats first[kVectors], second[kVectors];
    KVPLUG_UNROLL for (int v = 0; v < kVectors; ++v) {
      first[v] = load_shorts(y0 + v * kLanes);
      second[v] = load_shorts(y1 + v * kLanes);
    }
    KVPLUG_UNROLL for (int s = 0; s < kStrip; ++s) {
      const Floats a = splat_shorts(x0 + s * across), b = splat_shorts(x1 + s * across);
      KVPLUG_UNROLL for (int v = 0; v < kVectors; ++v) {
        tile[s][v] = add_short_products(tile[s][v], add_shorts(first[v], b), add_shorts(second[v], a));
      }
    }
  }

  const float* panel_;
  int words_;
  Words negated_terms_[kVectors];
};

}  // namespace prefill::winograd
}  // namespace
}  // namespace kvplug::cpu
