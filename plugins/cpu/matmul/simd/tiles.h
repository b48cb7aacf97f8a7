// Rows times a panel, a register tile at a time.
//
// A lane holds one column, and adds up its inputs in their order. So a result does not depend on its tile's shape, and
// one row streams through the same code that multiplies a batch.
#pragma once

#include "cpu/matmul/simd/panels.h"

namespace kvplug::cpu::matmul {
namespace {

constexpr int kFloatRows = kLanes == 16 ? 12 : 6;
constexpr int kIntegerRows = kLanes == 16 || kHasVnni ? 6 : 4;
constexpr int kIntegerSums = kLanes == 4 && kAccumulators == 24 ? 16 : 2 * kIntegerRows;
// Floats are summed in runs of so many blocks, which keeps the rounding error of a long row small.
constexpr int kRunBlocks = 4;
// From so many rows on, it pays to separate a panel's nibbles once.
constexpr int kRowsToWiden = 4 * kIntegerRows;

// How many of a panel's columns, out of each half, a tile takes at once.
constexpr int tile_columns(int rows, int registers) {
  int columns = kHalf;
  while (columns > kLanes && rows * 2 * columns / kLanes > registers) columns /= 2;
  return columns;
}

// The first column of a tile's vector, counted from the tile's own first.
constexpr int column_of(int vector) { return vector / 2 * kLanes + vector % 2 * kHalf; }

struct Tile {
  const Format& format;
  const char* panel;
  const void* blocks;
  const Target& target;
  int64_t row;
  int column;
};

template <int Rows, int Vectors>
KVPLUG_INLINE void finish(const Floats (&totals)[Rows][Vectors], const Tile& tile) {
  const Target target = tile.target;
  KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
      const int column = tile.column + column_of(v);
      const int64_t at = (tile.row + r) * target.stride + column;
      Floats result = totals[r][v];
      if (target.bias) result += load(target.bias + column);
      if (target.residual) result += load(target.residual + at);
      store(target.rows + at, result);
    }
  }
}

template <Values V, int Rows, int Vectors>
KVPLUG_KERNEL void integer_tile(const Tile& tile, Lookahead& lookahead) {
  constexpr bool is_int8 = V == Values::int8;
  const Format format = tile.format;
  const auto* x = static_cast<const QuantisedBlock*>(tile.blocks);
  const char* block = tile.panel;
  const int column = Vectors * kLanes == kPanel ? 0 : tile.column;
  Lookahead ahead = lookahead;
  Floats totals[Rows][Vectors] = {};
  for (int64_t b = 0; b < format.blocks; ++b, x += Rows, block += format.block_bytes) {
    ahead.step();
    Words sums[Rows][Vectors];
    KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPLUG_UNROLL for (Words& sum : sums[r]) sum = splat_word(is_int8 ? &x[r].int8_start : &x[r].int4_start);
    }
    KVPLUG_UNROLL for (int quad = 0; quad < kBlock / 4; ++quad) {
      Words weights[Vectors];
      KVPLUG_UNROLL for (int v = 0; v < Vectors; v += 2) load_quads<V>(block, quad, column + column_of(v), weights + v);
      KVPLUG_UNROLL for (Words& each : weights) each = in_register(is_int8 ? int8_operand(each) : each);
      KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
        const Words inputs = splat_word(x[r].values + 4 * quad);
        KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = is_int8 ? add_int8(sums[r][v], weights[v], inputs) : add_int4(sums[r][v], weights[v], inputs);
        }
      }
    }
    Floats dots[Rows][Vectors], scales[Vectors];
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
      KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
        dots[r][v] = __builtin_convertvector(is_int8 ? Ints(sums[r][v]) : int4_total(sums[r][v]), Floats);
      }
    }
    if (format.has_zero_points) {
      KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats negated = -load_zero_points(format, block, column + column_of(v));
        KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) dots[r][v] = fma(negated, splat(x[r].sum), dots[r][v]);
      }
    }
    KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) scales[v] = load_scales(format, block, column + column_of(v));
    KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) totals[r][v] =
          fma(dots[r][v], scales[v] * x[r].scale, totals[r][v]);
    }
  }
  lookahead = ahead;
  finish(totals, tile);
}

template <Values V, int Rows, int Vectors>
KVPLUG_KERNEL void float_tile(const Tile& tile, Lookahead& lookahead) {
  const Format format = tile.format;
  const auto* x = static_cast<const FloatBlock*>(tile.blocks);
  const char* block = tile.panel;
  const int column = Vectors * kLanes == kPanel ? 0 : tile.column;
  Lookahead ahead = lookahead;
  Floats totals[Rows][Vectors] = {};
  for (int64_t left = format.blocks; left > 0; left -= kRunBlocks) {
    Floats sums[Rows][Vectors] = {};
    KVPLUG_ROLLED for (int64_t b = smaller<int64_t>(left, kRunBlocks); b; --b, x += Rows, block += format.block_bytes) {
      ahead.step();
      _Pragma("GCC unroll 2") for (int input = 0; input < kBlock; ++input) {
        Floats weights[Vectors];
        KVPLUG_UNROLL for (int v = 0; v < Vectors; v += 2)
            load_floats<V>(block, input, column + column_of(v), weights + v);
        KVPLUG_UNROLL for (Floats& each : weights) each = in_register(each);
        KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats value = in_register(splat(x[r].values[input]));
          KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(weights[v], value, sums[r][v]);
        }
      }
    }
    KVPLUG_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPLUG_UNROLL for (int v = 0; v < Vectors; ++v) totals[r][v] += sums[r][v];
    }
    // The totals wait in memory, which leaves the registers to the sums.
    if constexpr (Rows > 1) asm("" : "+m"(totals));
  }
  lookahead = ahead;
  finish(totals, tile);
}

// Multiplies by `panel`, which is the product's own or a converted copy of it.
template <Values V, class Block>
void multiply_tiles(const Product& product, const Format& format, const char* panel) {
  constexpr bool is_float = std::is_same_v<Block, FloatBlock>;
  constexpr int height = is_float ? kFloatRows : kIntegerRows, registers = is_float ? kAccumulators : kIntegerSums;
  const int64_t passes = product.rows < height ? kHalf / tile_columns(int(product.rows), registers)
                                               : product.rows / height * (kHalf / tile_columns(height, registers));
  Lookahead ahead(product.format, product.panel, passes);
  for (int64_t row = 0; row < product.rows; row += height) {
    const Block* blocks = static_cast<const Block*>(product.tiles) + row * format.blocks;
    with_constant<height>(int(smaller<int64_t>(height, product.rows - row)), [&]<int Rows>(Constant<Rows>) {
      constexpr int columns = tile_columns(Rows, registers), vectors = 2 * columns / kLanes;
      for (int column = 0; column < kHalf; column += columns) {
        const Tile tile{format, panel, blocks, product.target, row, column};
        if constexpr (is_float) {
          float_tile<V, Rows, vectors>(tile, ahead);
        } else {
          integer_tile<V, Rows, vectors>(tile, ahead);
        }
      }
    });
  }
}

void multiply_integers(const Product& product) {
  const Format& format = product.format;
  if (format.values == Values::int8)
    return multiply_tiles<Values::int8, QuantisedBlock>(product, format, product.panel);
  if (product.rows < kRowsToWiden) return multiply_tiles<Values::int4, QuantisedBlock>(product, format, product.panel);
  char* wide = reinterpret_cast<char*>(product.scratch);
  multiply_tiles<Values::wide_int4, QuantisedBlock>(product, widen(format, product.panel, wide), wide);
}

void multiply_floats(const Product& product) {
  const Format& format = product.format;
  const char* panel = product.panel;
  if (format.values == Values::bfloat16) return multiply_tiles<Values::bfloat16, FloatBlock>(product, format, panel);
  if (format.values == Values::float16) return multiply_tiles<Values::float16, FloatBlock>(product, format, panel);
  if (format.values == Values::float32) return multiply_tiles<Values::float32, FloatBlock>(product, format, panel);
  const Format plain = dequantise(format, panel, product.scratch);
  multiply_tiles<Values::float32, FloatBlock>(product, plain, reinterpret_cast<const char*>(product.scratch));
}

}  // namespace
}  // namespace kvplug::cpu::matmul
