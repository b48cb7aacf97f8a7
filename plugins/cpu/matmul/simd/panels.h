// Reading a packed panel. Its columns are taken in strips of two vectors, which lie half a panel apart.
#pragma once

#include "cpu/matmul/simd/dot.h"

namespace kvplug::cpu::matmul {
namespace {

constexpr int kHalf = kPanel / 2;
constexpr int kLine = 64;

// Prefetches a few lines for each block that is multiplied. Matrices lie panel after panel, so it never has to jump.
struct Lookahead {
  uintptr_t next;
  int lines;

  // Several passes over a panel share the work of fetching the next one. A single pass is left to the hardware's
  // prefetcher, which is faster on Zen 4 if no software prefetch runs ahead of it.
  Lookahead(const Format& format, const char* panel, int64_t passes)
      : next(uintptr_t(panel) + format.blocks * format.block_bytes),
        lines(passes == 1 ? 0 : int((format.block_bytes / kLine + passes - 1) / passes)) {}

  KVPLUG_INLINE void step() {
    KVPLUG_ROLLED for (int i = 0; i < lines; ++i, next += kLine)
        __builtin_prefetch(reinterpret_cast<char*>(next), 0, 2);
  }
};

KVPLUG_INLINE Floats load_scales(const Format& format, const char* block, int index) {
  const char* scales = block + format.scales_at;
  if (format.scale_type == ElementType::float16) return load(reinterpret_cast<const Half*>(scales) + index);
  if (format.scale_type == ElementType::bfloat16) return load(reinterpret_cast<const BFloat*>(scales) + index);
  return load(reinterpret_cast<const float*>(scales) + index);
}

KVPLUG_INLINE Floats load_zero_points(const Format& format, const char* block, int index) {
  return load(reinterpret_cast<const BFloat*>(block + format.zero_points_at) + index);
}

// One quad of each column of a strip, with its offset.
template <Values V>
KVPLUG_INLINE void load_quads(const char* block, int quad, int column, Words* strip) {
  if constexpr (V == Values::int4) {
    const Words both = read<Words>(block + 4 * (quad * kHalf + column));
    strip[0] = both & 0x0F0F0F0F;
    strip[1] = both >> 4 & 0x0F0F0F0F;
  } else {
    strip[0] = read<Words>(block + 4 * (quad * kPanel + column));
    strip[1] = read<Words>(block + 4 * (quad * kPanel + column + kHalf));
  }
}

// One input's weights in a strip, before any zero point and scale.
template <Values V>
KVPLUG_INLINE void load_floats(const char* block, int input, int column, Floats* strip) {
  if constexpr (V == Values::bfloat16) {
    const Words both = read<Words>(block + 4 * (input * kHalf + column));
    strip[0] = Floats(both << 16);
    strip[1] = Floats(both & 0xFFFF0000);
  } else if constexpr (V == Values::int4 || V == Values::int8) {
    Words quads[2];
    load_quads<V>(block, input / 4, column, quads);
    KVPLUG_UNROLL for (int i = 0; i < 2; ++i) {
      const Ints value = Ints(quads[i] >> input % 4 * 8 & 0xFF) - (V == Values::int4 ? 8 : 128);
      strip[i] = __builtin_convertvector(value, Floats);
    }
  } else {
    using T = std::conditional_t<V == Values::fp8, Fp8, std::conditional_t<V == Values::float16, Half, float>>;
    strip[0] = load(reinterpret_cast<const T*>(block) + input * kPanel + column);
    strip[1] = load(reinterpret_cast<const T*>(block) + input * kPanel + column + kHalf);
  }
}

template <Values V>
using ValuesOf = std::integral_constant<Values, V>;

// Calls visit with the kind of a packed matrix's values as a compile-time constant.
template <class Visit>
KVPLUG_INLINE void with_values(Values values, Visit&& visit) {
  if (values == Values::int4) return visit(ValuesOf<Values::int4>{});
  if (values == Values::int8) return visit(ValuesOf<Values::int8>{});
  if (values == Values::fp8) return visit(ValuesOf<Values::fp8>{});
  if (values == Values::float16) return visit(ValuesOf<Values::float16>{});
  if (values == Values::bfloat16) return visit(ValuesOf<Values::bfloat16>{});
  visit(ValuesOf<Values::float32>{});
}

// Calls use(input, half, weights) for one strip of a block, with the weights as DequantizeLinear gives them.
template <Values V, class Use>
KVPLUG_INLINE void dequantise_strip(const Format format, const char* block, int column, Use use) {
  const int rows = larger(format.scale_rows, 1), share = kBlock / rows;
  for (int row = 0; row < rows; ++row) {
    Floats scales[2], zero_points[2];
    KVPLUG_UNROLL for (int i = 0; i < 2; ++i) {
      const int index = row * kPanel + column + i * kHalf;
      scales[i] = format.scale_rows ? load_scales(format, block, index) : splat(1);
      zero_points[i] = format.has_zero_points ? load_zero_points(format, block, index) : Floats{};
    }
    const auto convert = [&](int input) {
      Floats strip[2];
      load_floats<V>(block, input, column, strip);
      KVPLUG_UNROLL for (int i = 0; i < 2; ++i) use(input, i, (strip[i] - zero_points[i]) * scales[i]);
    };
    if (share % 4) {
      KVPLUG_ROLLED for (int input = row * share; input < (row + 1) * share; ++input) convert(input);
      continue;
    }
    KVPLUG_ROLLED for (int quad = row * share / 4; quad < (row + 1) * share / 4; ++quad) {
      KVPLUG_UNROLL for (int i = 0; i < 4; ++i) convert(4 * (quad & 7) + i);
    }
  }
}

// Writes a panel in float32, and returns its format.
KVPLUG_KERNEL Format dequantise(const Format& format, const char* panel, float* to) {
  with_values(format.values, [&]<Values V>(ValuesOf<V>) {
    for (int64_t b = 0; b < format.blocks; ++b, to += kBlock * kPanel) {
      KVPLUG_ROLLED for (int column = 0; column < kHalf; column += kLanes) {
        dequantise_strip<V>(format, panel + b * format.block_bytes, column, [=](int input, int half, Floats weights) {
          store(to + input * kPanel + column + half * kHalf, weights);
        });
      }
    }
  });
  return {Values::float32, ElementType::float32, 0, false, 0, 0, kBlock * kPanel * sizeof(float), format.blocks};
}

// Writes a 4-bit panel with a byte for each value, and returns its format.
KVPLUG_KERNEL Format widen(const Format format, const char* panel, char* to) {
  constexpr int growth = kBlock * kPanel / 2;
  Format wide = format;
  wide.values = Values::wide_int4;
  wide.scales_at += growth;
  wide.zero_points_at += growth;
  wide.block_bytes += growth;
  for (int64_t b = 0; b < format.blocks; ++b, panel += format.block_bytes, to += wide.block_bytes) {
    KVPLUG_UNROLL for (int quad = 0; quad < kBlock / 4; ++quad) {
      KVPLUG_UNROLL for (int column = 0; column < kHalf; column += kLanes) {
        Words strip[2];
        load_quads<Values::int4>(panel, quad, column, strip);
        write(to + 4 * (quad * kPanel + column), strip[0]);
        write(to + 4 * (quad * kPanel + column + kHalf), strip[1]);
      }
    }
    for (int at = format.scales_at; at < format.block_bytes; at += kLine)
      std::memcpy(to + growth + at, panel + at, kLine);
  }
  return wide;
}

KVPLUG_KERNEL void read_column(const Format& format, const char* panel, int column, float* values, int64_t size) {
  with_values(format.values, [&]<Values V>(ValuesOf<V>) {
    for (int64_t first = 0; first < size; first += kBlock, panel += format.block_bytes) {
      dequantise_strip<V>(format, panel, column % kHalf / kLanes * kLanes, [&](int input, int half, Floats weights) {
        if (half == column / kHalf && first + input < size) values[first + input] = weights[column % kLanes];
      });
    }
  });
}

}  // namespace
}  // namespace kvplug::cpu::matmul
