// Attention for many query rows of one KV head, where arithmetic is the cost. Each tile of keys passes all the panels.
#pragma once

#include "cpu/prefetch.h"
#include "cpu/simd/prefill_panel.h"
#include "cpu/simd/prefill_rounded.h"
#include "cpu/simd/rows.h"

namespace kvplug::cpu {
namespace {
namespace prefill {

constexpr int kRowsAhead = 4;

// Copies a pass's keys, values or rotary keys into a tile as float32, once for all its rows.
class Loader {
 public:
  // The tile after a copied one is prefetched over `steps` calls of `ahead.step()`.
  Loader(const Pass& pass, const PagedRows& cache, float* tile, int stride, int steps)
      : pass_(pass), cache_(cache), tile_(tile), stride_(stride), steps_(steps) {}

  void load(int64_t first) {
    const int64_t bytes = cache_.size * element_bytes(cache_.type);
    if (!rows_.count) locate(first);
    with_type(cache_.type, [&]<class T>(T) {
      for (int k = 0; k < rows_.count; ++k) {
        // Rows a power of two apart push each other out of the L2 cache, so they are prefetched again.
        if (k + kRowsAhead < rows_.count) prefetch_to_read(rows_.rows[k + kRowsAhead], bytes);
        upcast_row(reinterpret_cast<const T*>(rows_.rows[k]), tile_ + k * stride_, cache_.size);
      }
    });
    locate(first + rows_.count);
    ahead = Prefetcher(rows_, bytes, steps_);
  }

  Prefetcher ahead;

 private:
  void locate(int64_t first) { rows_.locate(cache_, first, smaller(first + tile_keys(pass_), pass_.end)); }

  const Pass& pass_;
  const PagedRows& cache_;
  float* const tile_;
  const int stride_, steps_;
  RowTile rows_;
};

void start_panels(const Pass& pass, float* panels) {
  const int stride = pass.keys.padded_size + pass.rotary.padded_size;
  for (int row = 0; row < pass.rows; row += kPanel) {
    const Panel panel(pass, panels, row);
    float* unset = row + kPanel > pass.rows ? panel.queries : panel.weighted;
    fill(unset, panel.sums + kPanel - unset, 0);
    fill(panel.maxima, kPanel, kNoMaximum);
    transpose(pass.queries + row * stride, stride, panel.queries, kPanel, smaller(kPanel, pass.rows - row),
              depth(pass));
    if (pass.rounded) round_queries(panel.queries, depth(pass), kPanel);
  }
}

void finish_panels(const Pass& pass, float* panels) {
  const int stride = pass.values.padded_size;
  for (int row = 0; row < pass.rows; row += kPanel) {
    const Panel panel(pass, panels, row);
    const int rows = smaller(kPanel, pass.rows - row);
    std::memcpy(pass.maxima + row, panel.maxima, rows * sizeof(float));
    std::memcpy(pass.sums + row, panel.sums, rows * sizeof(float));
    transpose(panel.weighted, kPanel, pass.weighted + row * stride, stride, pass.values.size, rows);
  }
}

// A strip may run past the last key or value element that a panel needs, so each tile has room for one more.
struct Scratch {
  int64_t rows, keys = 0, values, scores, panels, end;

  explicit Scratch(const Pass& pass)
      : rows(smaller<int64_t>(tile_keys(pass), pass.end - pass.begin) + kMaxStrip),
        values(values_are_keys(pass) ? keys : rows * key_stride(pass)),
        scores(values + rows * value_stride(pass)),
        panels(scores + round_up(rows * kPanel, kRowPadding)),
        end(panels + (pass.rows + kPanel - 1) / kPanel * Panel::floats(pass)) {}
};

int64_t scratch_floats(const Pass& pass) { return Scratch(pass).end; }

void run(const Pass& pass, float* scratch) {
  const Scratch at(pass);
  float *keys = scratch + at.keys, *values = scratch + at.values, *scores = scratch + at.scores;
  fill(scratch, at.panels, 0);  // padding is computed on and dropped; stale bits there could be slow subnormals
  start_panels(pass, scratch + at.panels);

  const int panels = (pass.rows + kPanel - 1) / kPanel;
  const int tile = tile_keys(pass);
  const int strip = smaller(kMaxStrip, kAccumulators / smaller(kVectors, (pass.rows + kLanes - 1) / kLanes));
  const int score_steps = panels * (tile / strip);
  const int value_steps = panels * larger(1, pass.values.size / strip);
  // Where one tile serves as both, the next is fetched during both matmuls.
  const bool shared = values_are_keys(pass);
  Loader key_loader(pass, pass.keys, keys, key_stride(pass), shared ? value_steps : score_steps);
  Loader rotary_loader(pass, pass.rotary, keys + pass.keys.padded_size, key_stride(pass), panels);
  Loader value_loader(pass, pass.values, values, value_stride(pass), value_steps);
  Prefetcher& next_keys = key_loader.ahead;
  Prefetcher& next_values = shared ? next_keys : value_loader.ahead;
  for (int64_t first = pass.begin; first < pass.end; first += tile) {
    const int64_t end = smaller(first + tile, pass.end);
    key_loader.load(first);
    if (pass.rotary.size) rotary_loader.load(first);
    if (!shared) value_loader.load(first);
    float value_scale = 1;
    if (pass.rounded) {
      round_keys(keys, int(end - first), pass.keys.padded_size, key_stride(pass));
      if (pass.winograd) add_key_terms(pass, keys, int(end - first));
      value_scale = round_values(values, int(end - first), pass.values.padded_size, value_stride(pass));
    }

    for (int row = 0; row < pass.rows; row += kPanel) {
      const int rows = smaller(kPanel, pass.rows - row);
      const RowMask* masks = pass.masks + row;
      rotary_loader.ahead.step();
      // Keys that no row of the panel sees are skipped.
      int64_t from = end, to = first;
      for (int r = 0; r < rows; ++r) {
        from = smaller(from, masks[r].begin);
        to = larger(to, masks[r].end);
      }
      from = larger(from, first);
      if (smaller(to, end) <= from) continue;
      if (pass.rounded) from -= (from - first) % 2;  // the values are in pairs
      const int count = int(smaller(to, end) - from);
      const int skipped = int(from - first);

      const Panel panel(pass, scratch + at.panels, row);
      with_constant<kVectors>((rows + kLanes - 1) / kLanes, [&]<int Vectors>(Constant<Vectors>) {
        auto scorer = pass.paired ? score<PairOr<float>, Vectors> : score<float, Vectors>;
        auto rounded_multiplier = multiply_rounded_values<PanelSide<Vectors>, Vectors>;
        if (pass.rounded) scorer = score_rounded<PanelSide<Vectors>>;
        if constexpr (kLanes == 16 && Vectors == kVectors) {
          if (pass.rounded && pass.winograd) {
            scorer = score_rounded<winograd::PanelSide>;
            rounded_multiplier = multiply_rounded_values<winograd::PanelSide, Vectors>;
          }
        }
        scorer(pass, panel, keys + skipped * key_stride(pass), count, scores, next_keys);
        cap_scores(scores, count * kPanel, pass.softcap);
        for (int r = 0; r < rows; ++r) {
          for_masked_keys(masks[r], from, count, [&](int key) { scores[key * kPanel + r] = kMasked; });
        }
        const SoftmaxStep<Vectors> step = softmax<Vectors>(panel, count, scores);
        if (pass.rounded) {
          const float* pairs = values + skipped / 2 * value_stride(pass);
          rounded_multiplier(pass, panel, pairs, value_scale, count, scores, step, next_values);
        } else {
          const float* rows = values + skipped * value_stride(pass);
          multiply_values<Vectors>(pass, panel, rows, count, scores, step.rescale, next_values);
        }
      });
    }
  }
  finish_panels(pass, scratch + at.panels);
}

}  // namespace prefill
}  // namespace
}  // namespace kvplug::cpu
