// Attention for many query rows of one KV head, where arithmetic is the cost.
//
// Query rows lie across a vector's lanes. Keys and values are then broadcast one element at a time, so neither is
// transposed, any head size works, and the online softmax needs no step across lanes.
#pragma once

#include "cpu/simd/matmul.h"
#include "cpu/simd/pages.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/softmax.h"

namespace kvplug::cpu {
namespace {
namespace prefill {

constexpr int kRowsAhead = 4;
constexpr int kVectors = 3;                // of query rows in a panel
constexpr int kPanel = kVectors * kLanes;  // rows
// Keys, or value elements, in a register tile. A panel of fewer vectors needs a longer strip to keep the core busy.
constexpr int kMaxStrip = 8;
template <int Vectors>
constexpr int kStrip = kAccumulators / Vectors < kMaxStrip ? kAccumulators / Vectors : kMaxStrip;
template <int Vectors>
using Registers = Floats[kStrip<Vectors>][Vectors];

// The length of a query, and of a key with its rotary part.
int depth(const Pass& pass) { return pass.rotary.size ? pass.keys.padded_size + pass.rotary.size : pass.keys.size; }

// A latent row is the key, and starts with the value. One copy of it serves as both.
bool values_are_keys(const Pass& pass) {
  return pass.values.base == pass.keys.base && pass.values.row_bytes == pass.keys.row_bytes &&
         pass.values.size <= pass.keys.size && !pass.paired;
}

// Rows of a power-of-two length would all fall into a few sets of the L1 cache.
int key_stride(const Pass& pass) { return (pass.keys.padded_size + pass.rotary.padded_size) | kRowPadding; }
int value_stride(const Pass& pass) {
  return values_are_keys(pass) ? key_stride(pass) : pass.values.padded_size | kRowPadding;
}

// A tile shares the L2 cache with the next one, which is on its way.
int tile_keys(const Pass& pass) { return key_stride(pass) > 384 ? kTileKeys / 2 : kTileKeys; }

// The state of kPanel query rows, each array [...][kPanel].
struct Panel {
  float *queries, *weighted, *maxima, *sums;

  static int64_t floats(const Pass& pass) { return (depth(pass) + pass.values.size + kMaxStrip + 2) * kPanel; }

  Panel(const Pass& pass, float* panels, int row)
      : queries(panels + row / kPanel * floats(pass)),
        weighted(queries + depth(pass) * kPanel),
        maxima(weighted + (pass.values.size + kMaxStrip) * kPanel),
        sums(maxima + kPanel) {}
};

// tile[s][v] += the sum over i < depth of scalars[s * across + i * along] * panel[i][v]
template <class T, int Vectors>
KVPLUG_INLINE void multiply(Registers<Vectors>& tile, const float* scalars, int64_t across, int64_t along,
                            const float* panel, int depth) {
  _Pragma("GCC unroll 4") for (int i = 0; i < depth; ++i, scalars += along, panel += kPanel) {
    outer_product<T>(
        tile, [&](int s) { return splat(scalars[s * across]); }, [&](int v) { return load(panel + v * kLanes); });
  }
}

template <int Vectors>
KVPLUG_INLINE void store_tile(float* to, const Registers<Vectors>& tile) {
  KVPLUG_UNROLL for (int s = 0; s < kStrip<Vectors>; ++s) {
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) store(to + s * kPanel + v * kLanes, tile[s][v]);
  }
}

template <class T, int Vectors>
KVPLUG_KERNEL void score(const Pass& pass, const Panel& panel, const float* keys, int count, float* scores,
                         Prefetcher& ahead) {
  const int stride = key_stride(pass), size = depth(pass);
  for (int k = 0; k < count; k += kStrip<Vectors>) {
    ahead.step();
    Registers<Vectors> tile = {};
    multiply<T, Vectors>(tile, keys + k * stride, stride, 1, panel.queries, size);
    if constexpr (std::is_same_v<T, Pair>) {
      KVPLUG_UNROLL for (auto& key : tile) { KVPLUG_UNROLL for (Floats& scores : key) scores *= pass.score_scale; }
    }
    store_tile<Vectors>(scores + k * kPanel, tile);
  }
}

// One step of the online softmax: turns scores into weights, and returns the factors by which earlier sums must be
// rescaled to the new maxima.
template <int Vectors>
KVPLUG_INLINE void softmax(const Panel& panel, int count, float* scores, Floats (&rescale)[Vectors]) {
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
    rescale[v] = exp2(load(panel.maxima + v * kLanes) - maxima[v]);
    store(panel.maxima + v * kLanes, maxima[v]);
    store(panel.sums + v * kLanes, load(panel.sums + v * kLanes) * rescale[v] + sums[v]);
  }
}

template <int Vectors>
KVPLUG_KERNEL void multiply_values(const Pass& pass, const Panel& panel, const float* values, int count,
                                   const float* weights, const Floats (&rescale)[Vectors], Prefetcher& ahead) {
  const int stride = value_stride(pass);
  for (int d = 0; d < pass.values.size; d += kStrip<Vectors>) {
    ahead.step();
    float* weighted = panel.weighted + d * kPanel;
    Registers<Vectors> tile;
    KVPLUG_UNROLL for (int s = 0; s < kStrip<Vectors>; ++s) {
      KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) tile[s][v] =
          load(weighted + s * kPanel + v * kLanes) * rescale[v];
    }
    multiply<float, Vectors>(tile, values + d, 1, stride, weights, count);
    store_tile<Vectors>(weighted, tile);
  }
}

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
        if (k + kRowsAhead < rows_.count) prefetch_row(rows_.rows[k + kRowsAhead], bytes);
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
      const int count = int(smaller(to, end) - from);
      const int skipped = int(from - first);
      if (count <= 0) continue;

      const Panel panel(pass, scratch + at.panels, row);
      with_constant<kVectors>((rows + kLanes - 1) / kLanes, [&]<int Vectors>(Constant<Vectors>) {
        const auto scorer = pass.paired ? score<PairOr<float>, Vectors> : score<float, Vectors>;
        scorer(pass, panel, keys + skipped * key_stride(pass), count, scores, next_keys);
        cap_scores(scores, count * kPanel, pass.softcap);
        for (int r = 0; r < rows; ++r) {
          for_masked_keys(masks[r], from, count, [&](int key) { scores[key * kPanel + r] = kMasked; });
        }
        Floats rescale[Vectors];
        softmax<Vectors>(panel, count, scores, rescale);
        multiply_values<Vectors>(pass, panel, values + skipped * value_stride(pass), count, scores, rescale,
                                 next_values);
      });
    }
  }
  finish_panels(pass, scratch + at.panels);
}

}  // namespace prefill
}  // namespace
}  // namespace kvplug::cpu
