// Tensor-core instructions.
//
// One register of a fragment is an 8x8 tile of 16-bit elements: lane 4 * row + pair holds columns 2 * pair and
// 2 * pair + 1. So a row of the register file, read as 64 elements, is that tile in row-major order. An 8-bit
// fragment is the same with two neighbours along k in each element.
#include <cstring>

#include "isa/addressing.h"
#include "isa/float_formats.h"

namespace emulator {
namespace {

constexpr int kSide = 8;

using Tile = std::array<std::array<float, kSide>, kSide>;

// Interleaving the upper four rows with the lower four, three times over, transposes a tile.
Row transposed(const Row& fragment) {
  using Line = uint16_t __attribute__((vector_size(kSide * sizeof(uint16_t))));
  auto lines = std::bit_cast<std::array<Line, kSide>>(fragment);
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    const auto old = lines;
#pragma GCC unroll 4
    for (int row = 0; row < kSide / 2; ++row) {
      lines[2 * row] = __builtin_shufflevector(old[row], old[row + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      lines[2 * row + 1] = __builtin_shufflevector(old[row], old[row + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
  }
  return std::bit_cast<Row>(lines);
}

template <const FloatFormat& kFormat>
Tile widened(const Row& fragment, int shift) {
  const auto elements = std::bit_cast<std::array<uint16_t, kSide * kSide>>(fragment);
  std::array<float, kSide * kSide> values;
  for (size_t index = 0; index < values.size(); ++index) values[index] = kFormat.decode(elements[index] >> shift);
  return std::bit_cast<Tile>(values);
}

void take_whole_warp(Decoder& decoder) {
  decoder.require({"sync", "aligned"});
  decoder.instruction.flow = Flow::kWholeWarp;
  decoder.instruction.profiled = true;
}

// A's registers are its upper and lower tiles for each step along k. B's are one tile a step, stored by columns.
// The accumulator's are the even and odd columns of the upper tile, and then of the lower.
template <const FloatFormat& kFormat>
Action multiply_tiles(Decoder& decoder, int steps) {
  using Line = float __attribute__((vector_size(kSide * sizeof(float))));
  const std::vector<Register> d = decoder.targets(kF32, 4), a = decoder.sources(kB32, 2 * steps),
                              b = decoder.sources(kB32, steps), c = decoder.sources(kF32, 4);
  return [=](Warp& warp, LaneMask) {
    Line sums[2][kSide] = {};
    for (int step = 0; step < steps; ++step) {
      const Row by_rows = transposed(warp.row(b[step]));
      for (int shift = 0; shift < 16; shift += kFormat.bits()) {
        const auto right = std::bit_cast<std::array<Line, kSide>>(widened<kFormat>(by_rows, shift));
        for (int half = 0; half < 2; ++half) {
          const Tile left = widened<kFormat>(warp.row(a[2 * step + half]), shift);
          for (int row = 0; row < kSide; ++row) {
#pragma GCC unroll 8
            for (int k = 0; k < kSide; ++k) sums[half][row] += left[row][k] * right[k];
          }
        }
      }
    }
    const auto products = std::bit_cast<std::array<PerLane<std::array<float, 2>>, 2>>(sums);
    std::array<PerLane<float>, 4> results;
    for (int half = 0; half < 2; ++half) {
      for (int lane = 0; lane < kLanes; ++lane) {
        results[2 * half][lane] = products[half][lane][0] + warp.get<float>(c[2 * half], lane);
        results[2 * half + 1][lane] = products[half][lane][1] + warp.get<float>(c[2 * half + 1], lane);
      }
    }
    for (int index = 0; index < 4; ++index) warp.row(d[index]) = std::bit_cast<Row>(results[index]);
  };
}

Action multiply_accumulate(Decoder& decoder) {
  take_whole_warp(decoder);
  decoder.require({"row", "col", "f32", "f32"});
  if (decoder.take("m16n8k32")) {
    decoder.require({"e4m3", "e4m3"});
    decoder.require_architecture(89);
    return multiply_tiles<kE4m3>(decoder, 2);
  }
  const int steps = 1 + decoder.choose({"m16n8k8", "m16n8k16"});
  const bool brain = decoder.choose({"f16", "bf16"});
  decoder.require({brain ? "bf16" : "f16"});
  return brain ? multiply_tiles<kBrain>(decoder, steps) : multiply_tiles<kHalf>(decoder, steps);
}

// Lane 8 * tile + row gives the address of that row.
template <bool kStores>
Action transfer_tiles(Decoder& decoder) {
  take_whole_warp(decoder);
  decoder.require({"m8n8", "b16"});
  const int count = 1 << decoder.choose({"x1", "x2", "x4"});
  const bool transposes = decoder.take("trans");
  const Access access{
      .space = decoder.space(), .use = kStores ? Use::kWrite : Use::kRead, .bytes = 16, .by_whole_warp = true};
  std::vector<Register> tiles;
  if (!kStores) tiles = decoder.targets(kB32, count);
  const Address address = decoder.address();
  if (kStores) tiles = decoder.sources(kB32, count);

  return [=](Warp& warp, LaneMask) {
    const PerLane<uint64_t> addresses = addresses_of(warp, address);
    for (int tile = 0; tile < count; ++tile) {
      Row& fragment = warp.row(tiles[tile]);
      Row rows = kStores && transposes ? transposed(fragment) : fragment;
      for (int row = 0, lane = kSide * tile; row < kSide; ++row, ++lane) {
        void* held = &rows[4 * row];
        void* memory = touch(warp, lane, access, addresses[lane]);
        std::memcpy(kStores ? memory : held, kStores ? held : memory, 16);
      }
      if (!kStores) fragment = transposes ? transposed(rows) : rows;
    }
  };
}

Action transpose_tile(Decoder& decoder) {
  take_whole_warp(decoder);
  decoder.require({"m8n8", "trans", "b16"});
  const Register target = decoder.target(kB32), source = decoder.source(kB32);
  return [=](Warp& warp, LaneMask) { warp.row(target) = transposed(warp.row(source)); };
}

}  // namespace

InstructionSet matrix_instructions() {
  return {{"mma", multiply_accumulate},
          {"ldmatrix", transfer_tiles<false>},
          {"stmatrix", transfer_tiles<true>},
          {"movmatrix", transpose_tile}};
}

}  // namespace emulator
