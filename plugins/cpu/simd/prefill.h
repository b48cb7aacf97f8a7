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
using Tile = RowTile<kKeys>;

// Rows of a power-of-two length would all fall into a few sets of the L1 cache.
int tile_stride(const PagedRows& cache) { return cache.padded_size | kRowPadding; }

// The state of kPanel query rows, each array [...][kPanel].
struct Panel {
  float *queries, *weighted, *maxima, *sums;

  static int64_t floats(const Pass& pass) { return (pass.keys.size + pass.values.padded_size + 2) * kPanel; }

  Panel(const Pass& pass, float* panels, int row)
      : queries(panels + row / kPanel * floats(pass)),
        weighted(queries + pass.keys.size * kPanel),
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
  const int stride = tile_stride(pass.keys);
  for (int k = 0; k < count; k += kStrip) {
    ahead.step();
    Floats tile[kStrip][Vectors] = {};
    multiply(tile, keys + k * stride, stride, 1, panel.queries, pass.keys.size);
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
    multiply(tile, values + d, 1, tile_stride(pass.values), weights, count);
    store_tile(weighted, tile);
  }
}

// Copies a tile out of the cache as float32, once for all the pass's rows.
void gather(ElementType type, const PagedRows& cache, const Tile& tile, float* to) {
  for (int k = 0; k < tile.count; ++k) widen(type, tile.rows[k], to + k * tile_stride(cache), cache.size);
}

void start_panels(const Pass& pass, float* panels) {
  for (int row = 0; row < pass.rows; row += kPanel) {
    const Panel panel(pass, panels, row);
    fill(panel.queries, Panel::floats(pass), 0);
    fill(panel.maxima, kPanel, kNoMaximum);
    for (int r = 0; r < smaller(kPanel, pass.rows - row); ++r) {
      const float* query = pass.queries + (row + r) * pass.keys.padded_size;
      for (int d = 0; d < pass.keys.size; ++d) panel.queries[d * kPanel + r] = query[d];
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
      : values((kKeys + kStrip) * tile_stride(pass.keys)),
        scores(values + kKeys * tile_stride(pass.values)),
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
  const int64_t bytes = element_bytes(pass.cache_type);
  Tile key_rows, value_rows;
  key_rows.locate(pass.keys, pass.begin, pass.end);
  value_rows.locate(pass.values, pass.begin, pass.end);
  for (int64_t first = pass.begin; first < pass.end; first += kKeys) {
    const int64_t end = first + key_rows.count;
    gather(pass.cache_type, pass.keys, key_rows, keys);
    gather(pass.cache_type, pass.values, value_rows, values);
    key_rows.locate(pass.keys, end, pass.end);
    value_rows.locate(pass.values, end, pass.end);
    Prefetcher next_keys(key_rows, pass.keys.size * bytes, panels * (kKeys / kStrip));
    Prefetcher next_values(value_rows, pass.values.size * bytes, panels * larger(1, pass.values.size / kStrip));

    for (int row = 0; row < pass.rows; row += kPanel) {
      const int rows = smaller(kPanel, pass.rows - row);
      const RowMask* masks = pass.masks + row;
      // Keys that no row of the panel sees are skipped.
      int64_t from = end, to = first;
      for (int r = 0; r < rows; ++r) from = smaller(from, masks[r].begin), to = larger(to, masks[r].end);
      from = larger(from, first);
      const int count = int(smaller(to, end) - from), skipped = int(from - first);
      if (count <= 0) continue;

      const Panel panel(pass, scratch + at.panels, row);
      with_constant<kVectors>((rows + kLanes - 1) / kLanes, [&]<int Vectors>(Constant<Vectors>) {
        score<Vectors>(pass, panel, keys + skipped * tile_stride(pass.keys), count, scores, next_keys);
        cap_scores(scores, count * kPanel, pass.softcap);
        for (int r = 0; r < rows; ++r) {
          for_unseen_keys(masks[r], from, count, [&](int key) { scores[key * kPanel + r] = kHidden; });
        }
        Floats shrink[Vectors];
        softmax<Vectors>(panel, count, scores, shrink);
        weigh<Vectors>(pass, panel, values + skipped * tile_stride(pass.values), count, scores, shrink, next_values);
      });
    }
  }
  finish_panels(pass, scratch + at.panels);
}

}  // namespace prefill
}  // namespace
}  // namespace kvplug::cpu
