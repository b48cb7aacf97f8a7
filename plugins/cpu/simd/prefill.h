// Attention for many query rows of one KV head, where arithmetic is the cost.
//
// Query rows lie across a vector's lanes. Keys and values are then broadcast one element at a time, so neither is
// transposed, any head size works, and the online softmax needs no step across lanes.
#pragma once

#include "cpu/simd/pages.h"
#include "cpu/simd/softmax.h"

namespace kvplug::cpu {
namespace {
namespace prefill {

constexpr int kKeys = 128;
constexpr int kVectors = 3;                       // of query rows in a panel
constexpr int kPanel = kVectors * kLanes;         // rows
constexpr int kStrip = kAccumulators / kVectors;  // keys, or value elements, in a register tile
static_assert(kKeys % kStrip == 0 && kRowPadding % kStrip == 0);

// The length of a query, and of a key with its rotary part.
int depth(const Pass& pass) { return pass.rotary.size ? pass.keys.padded_size + pass.rotary.size : pass.keys.size; }

// A latent row is the key, and starts with the value. One copy of it serves as both.
bool values_are_keys(const Pass& pass) {
  return pass.values.base == pass.keys.base && pass.values.row_bytes == pass.keys.row_bytes &&
         pass.values.size <= pass.keys.size;
}

// Rows of a power-of-two length would all fall into a few sets of the L1 cache.
int key_stride(const Pass& pass) { return (pass.keys.padded_size + pass.rotary.padded_size) | kRowPadding; }
int value_stride(const Pass& pass) {
  return values_are_keys(pass) ? key_stride(pass) : pass.values.padded_size | kRowPadding;
}

// The state of kPanel query rows, each array [...][kPanel].
struct Panel {
  float *queries, *weighted, *maxima, *sums;

  static int64_t floats(const Pass& pass) { return (depth(pass) + pass.values.padded_size + 2) * kPanel; }

  Panel(const Pass& pass, float* panels, int row)
      : queries(panels + row / kPanel * floats(pass)),
        weighted(queries + depth(pass) * kPanel),
        maxima(weighted + pass.values.padded_size * kPanel),
        sums(maxima + kPanel) {}
};

// tile[s][v] += the sum over i < depth of scalars[s * across + i * along] * panel[i][v]
template <int Vectors>
KVPLUG_INLINE void multiply(Floats (&tile)[kStrip][Vectors], const float* scalars, int64_t across, int64_t along,
                            const float* panel, int depth) {
  _Pragma("GCC unroll 4") for (int i = 0; i < depth; ++i, scalars += along, panel += kPanel) {
    Floats rows[Vectors];
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) rows[v] = in_register(load(panel + v * kLanes));
    KVPLUG_UNROLL for (int s = 0; s < kStrip; ++s) {
      const Floats scalar = splat(scalars[s * across]);
      KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) tile[s][v] += scalar * rows[v];
    }
  }
}

template <int Vectors>
KVPLUG_INLINE void store_tile(float* to, const Floats (&tile)[kStrip][Vectors]) {
  KVPLUG_UNROLL for (int s = 0; s < kStrip; ++s) {
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) store(to + s * kPanel + v * kLanes, tile[s][v]);
  }
}

template <int Vectors>
KVPLUG_KERNEL void score(const Pass& pass, const Panel& panel, const float* keys, int count, float* scores,
                         Prefetcher& ahead) {
  const int stride = key_stride(pass);
  for (int k = 0; k < count; k += kStrip) {
    ahead.step();
    Floats tile[kStrip][Vectors] = {};
    multiply(tile, keys + k * stride, stride, 1, panel.queries, depth(pass));
    store_tile(scores + k * kPanel, tile);
  }
}

// Turns scores into weights under the new maxima, and gives the factor that brings earlier sums under them too.
template <int Vectors>
KVPLUG_INLINE void softmax(const Panel& panel, int count, float* scores, Floats (&shrink)[Vectors]) {
  Floats maxima[Vectors], sums[Vectors] = {};
  KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) maxima[v] = load(panel.maxima + v * kLanes);
  for (const float* at = scores; at < scores + count * kPanel; at += kPanel) {
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) maxima[v] = larger(load(at + v * kLanes), maxima[v]);
  }
  for (float* at = scores; at < scores + count * kPanel; at += kPanel) {
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats weight = exp2(load(at + v * kLanes) - maxima[v]);
      store(at + v * kLanes, weight);
      sums[v] += weight;
    }
  }
  KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
    shrink[v] = exp2(load(panel.maxima + v * kLanes) - maxima[v]);
    store(panel.maxima + v * kLanes, maxima[v]);
    store(panel.sums + v * kLanes, load(panel.sums + v * kLanes) * shrink[v] + sums[v]);
  }
}

template <int Vectors>
KVPLUG_KERNEL void weigh(const Pass& pass, const Panel& panel, const float* values, int count, const float* weights,
                         const Floats (&shrink)[Vectors], Prefetcher& ahead) {
  for (int d = 0; d < pass.values.size; d += kStrip) {
    ahead.step();
    float* weighted = panel.weighted + d * kPanel;
    Floats tile[kStrip][Vectors];
    KVPLUG_UNROLL for (int s = 0; s < kStrip; ++s) {
      KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) tile[s][v] = load(weighted + s * kPanel + v * kLanes) * shrink[v];
    }
    multiply(tile, values + d, 1, value_stride(pass), weights, count);
    store_tile(weighted, tile);
  }
}

// Copies a pass's keys, values or rotary keys into a tile as float32, once for all its rows.
class Loader {
 public:
  // The tile after a copied one is prefetched over `steps` calls of `ahead.step()`.
  Loader(const PagedRows& cache, float* tile, int stride, int steps)
      : cache_(cache), tile_(tile), stride_(stride), steps_(steps) {}

  void load(int64_t first, int64_t end) {
    if (!rows_.count) rows_.locate(cache_, first, end);
    for (int k = 0; k < rows_.count; ++k) widen(cache_.type, rows_.rows[k], tile_ + k * stride_, cache_.size);
    rows_.locate(cache_, first + kKeys, end);
    ahead = Prefetcher(rows_, cache_.size * element_bytes(cache_.type), steps_);
  }

  Prefetcher ahead;

 private:
  const PagedRows& cache_;
  float* const tile_;
  const int stride_, steps_;
  RowTile<kKeys> rows_;
};

void start_panels(const Pass& pass, float* panels) {
  for (int row = 0; row < pass.rows; row += kPanel) {
    const Panel panel(pass, panels, row);
    fill(panel.queries, Panel::floats(pass), 0);
    fill(panel.maxima, kPanel, kNoMaximum);
    for (int r = 0; r < smaller(kPanel, pass.rows - row); ++r) {
      const float* query = pass.queries + (row + r) * (pass.keys.padded_size + pass.rotary.padded_size);
      for (int d = 0; d < depth(pass); ++d) panel.queries[d * kPanel + r] = query[d];
    }
  }
}

void finish_panels(const Pass& pass, float* panels) {
  for (int row = 0; row < pass.rows; ++row) {
    const Panel panel(pass, panels, row);
    const int r = row % kPanel;
    pass.maxima[row] = panel.maxima[r];
    pass.sums[row] = panel.sums[r];
    float* weighted = pass.weighted + row * pass.values.padded_size;
    for (int d = 0; d < pass.values.size; ++d) weighted[d] = panel.weighted[d * kPanel + r];
  }
}

// A strip may run past the last key that a panel needs, so the key and score tiles have room for one more.
struct Scratch {
  int64_t keys = 0, values, scores, panels, end;

  explicit Scratch(const Pass& pass)
      : values(values_are_keys(pass) ? keys : (kKeys + kStrip) * key_stride(pass)),
        scores(values + (kKeys + kStrip) * value_stride(pass)),
        panels(scores + (kKeys + kStrip) * kPanel),
        end(panels + (pass.rows + kPanel - 1) / kPanel * Panel::floats(pass)) {}
};

int64_t scratch_floats(const Pass& pass) { return Scratch(pass).end; }

void run(const Pass& pass, float* scratch) {
  const Scratch at(pass);
  float *keys = scratch + at.keys, *values = scratch + at.values, *scores = scratch + at.scores;
  fill(scratch, at.panels, 0);  // padding is computed on and dropped; stale bits there could be slow subnormals
  start_panels(pass, scratch + at.panels);

  const int panels = (pass.rows + kPanel - 1) / kPanel;
  const int score_steps = panels * (kKeys / kStrip), weigh_steps = panels * larger(1, pass.values.size / kStrip);
  Loader key_loader(pass.keys, keys, key_stride(pass), values == keys ? weigh_steps : score_steps);
  Loader rotary_loader(pass.rotary, keys + pass.keys.padded_size, key_stride(pass), panels);
  Loader value_loader(pass.values, values, value_stride(pass), weigh_steps);
  Prefetcher& next_keys = (values == keys ? value_loader : key_loader).ahead;
  Prefetcher& next_values = (values == keys ? key_loader : value_loader).ahead;
  for (int64_t first = pass.begin; first < pass.end; first += kKeys) {
    const int64_t end = smaller(first + kKeys, pass.end);
    key_loader.load(first, pass.end);
    if (pass.rotary.size) rotary_loader.load(first, pass.end);
    if (values != keys) value_loader.load(first, pass.end);

    for (int row = 0; row < pass.rows; row += kPanel) {
      const int rows = smaller(kPanel, pass.rows - row);
      const RowMask* masks = pass.masks + row;
      rotary_loader.ahead.step();
      // Keys that no row of the panel sees are skipped.
      int64_t from = end, to = first;
      for (int r = 0; r < rows; ++r) from = smaller(from, masks[r].begin), to = larger(to, masks[r].end);
      from = larger(from, first);
      const int count = int(smaller(to, end) - from), skipped = int(from - first);
      if (count <= 0) continue;

      const Panel panel(pass, scratch + at.panels, row);
      with_constant<kVectors>((rows + kLanes - 1) / kLanes, [&]<int Vectors>(Constant<Vectors>) {
        score<Vectors>(pass, panel, keys + skipped * key_stride(pass), count, scores, next_keys);
        cap_scores(scores, count * kPanel, pass.softcap);
        for (int r = 0; r < rows; ++r) {
          for_unseen_keys(masks[r], from, count, [&](int key) { scores[key * kPanel + r] = kHidden; });
        }
        Floats shrink[Vectors];
        softmax<Vectors>(panel, count, scores, shrink);
        weigh<Vectors>(pass, panel, values + skipped * value_stride(pass), count, scores, shrink, next_values);
      });
    }
  }
  finish_panels(pass, scratch + at.panels);
}

}  // namespace prefill
}  // namespace
}  // namespace kvplug::cpu
