// The instructions of sm_90a that four warps run together.
//
// Each warp works out its 16 rows of a wgmma at once. Its registers and its operands in shared memory then stay marked
// as in flight until it waits, so no kernel that passes can tell this from a product that runs in the background.
#include <cstring>

#include "isa/addressing.h"
#include "isa/float_formats.h"

namespace emulator {
namespace {

constexpr int kWarpRows = 16, kDepth = 16, kMostColumns = 256;
constexpr int kPieceBytes = 16, kPiece = 8;  // a piece is what a swizzle moves as one

// Where a matrix of 16-bit elements lies in shared memory. Its lines are A's rows or B's columns.
struct Descriptor {
  explicit Descriptor(uint64_t bits)
      : start(field(bits, 0)), leading(field(bits, 16)), stride(field(bits, 32)), span(256 >> (bits >> 62)) {
    if (span == 256 || bits >> 49 & 7) {
      throw Fault{"unsupported descriptor", hex(bits) + " has no swizzle, or a base offset", kWholeWarp};
    }
  }

  static uint32_t field(uint64_t bits, int first) { return (bits >> first & 0x3fff) * kPieceBytes; }
  uint32_t swizzled(uint32_t address) const { return address ^ (address >> 3 & (span - kPieceBytes)); }

  // The piece that runs along the depth from here, and, in a transposed matrix, the one that runs across lines.
  uint32_t along(int line, int depth) const {
    return swizzled(start + line / 8 * stride + line % 8 * span + 2 * depth);
  }
  uint32_t across(int line, int depth) const {
    return swizzled(start + 2 * line / span * leading + 2 * line % span + depth / 8 * stride + depth % 8 * span);
  }

  uint32_t start, leading, stride, span;
};

template <int kLines>
using Matrix = std::array<std::array<float, kLines>, kDepth>;

template <const FloatFormat& kFormat>
std::array<float, kPiece> read_piece(Warp& warp, uint32_t address) {
  std::array<uint16_t, kPiece> elements;
  std::memcpy(&elements, begin_async_read(warp, address), kPieceBytes);
  std::array<float, kPiece> values;
  for (int index = 0; index < kPiece; ++index) values[index] = kFormat.decode(elements[index]);
  return values;
}

template <const FloatFormat& kFormat, size_t kLines>
void read_matrix(Warp& warp, const Descriptor& from, int first, int lines, bool transposed,
                 std::array<std::array<float, kLines>, kDepth>& to) {
  for (int line = 0; line < lines; line += transposed ? kPiece : 1) {
    for (int depth = 0; depth < kDepth; depth += transposed ? 1 : kPiece) {
      if (transposed) {
        std::ranges::copy(read_piece<kFormat>(warp, from.across(first + line, depth)), &to[depth][line]);
      } else {
        const auto values = read_piece<kFormat>(warp, from.along(first + line, depth));
        for (int index = 0; index < kPiece; ++index) to[depth + index][line] = values[index];
      }
    }
  }
}

// The registers are those of mma.m16n8k16's A.
template <const FloatFormat& kFormat>
void read_fragments(Warp& warp, const std::vector<Register>& registers, Matrix<kWarpRows>& to) {
  for (int tile = 0; tile < 4; ++tile) {
    for (int at = 0; at < 2 * kLanes; ++at) {
      to[tile / 2 * 8 + at % 8][tile % 2 * 8 + at / 8] =
          kFormat.decode(warp.row(registers[tile])[at / 2] >> at % 2 * 16);
    }
  }
}

uint64_t uniform(const Warp& warp, Register reg) {
  const PerLane<uint64_t> values = warp.get_bits(reg);
  const auto other = std::ranges::find_if(values, [&](uint64_t value) { return value != values[0]; });
  if (other != values.end())
    throw Fault{"divergent warpgroup", "lanes disagree on an operand", int(other - &values[0])};
  return values[0];
}

int take_columns(Decoder& decoder) {
  for (int columns = 8; columns <= kMostColumns; columns += 8) {
    if (decoder.take(concat("m64n", columns, "k16"))) return columns;
  }
  decoder.reject("unknown shape");
}

template <const FloatFormat& kFormat>
Action multiply(Decoder& decoder) {
  const int columns = take_columns(decoder);
  const std::vector<Register> d = decoder.targets(kF32, columns / 2);
  const bool a_in_registers = decoder.peek_operand() && decoder.peek_operand()->kind == Operand::kGroup;
  const std::vector<Register> a = a_in_registers ? decoder.sources(kB32, 4) : decoder.sources(kB64, 1);
  const Register b = decoder.source(kB64), accumulates = decoder.source(kPred);
  if (decoder.literal() != 1 || decoder.literal() != 1) decoder.reject("unknown form: a negated operand");
  if (!a_in_registers && decoder.literal()) decoder.reject("unknown form: a transposed A");
  const bool b_transposed = decoder.literal();
  decoder.instruction.profiled = true;
  decoder.instruction.reads = decoder.instruction.writes = {};

  return [=](Warp& warp, LaneMask) {
    const uint64_t a_bits = a_in_registers ? 0 : uniform(warp, a[0]), b_bits = uniform(warp, b);
    warp.block.keep_in_step(warp, a_bits, b_bits);
    warp.block.order.tick();
    const Stamp stamp = warp.stamp(kWholeWarp, Use::kRead);
    for (Register reg : d) warp.register_rules.before_product(reg, columns, stamp);

    Matrix<kWarpRows> left;
    Matrix<kMostColumns> right;
    if (a_in_registers) {
      for (Register reg : a) warp.register_rules.before_product(reg, RegisterRules::kMultiplicand, stamp);
      read_fragments<kFormat>(warp, a, left);
    } else {
      read_matrix<kFormat>(warp, Descriptor(a_bits), warp.index % kGroupWarps * kWarpRows, kWarpRows, false, left);
    }
    read_matrix<kFormat>(warp, Descriptor(b_bits), 0, columns, b_transposed, right);

    // Every eight columns have the four registers of mma.m16n8k16's accumulator.
    using Line = float __attribute__((vector_size(8 * sizeof(float))));
    const bool adds = warp.get<bool>(accumulates, 0);
    for (int pair = 0; pair < columns / 4; ++pair) {
      Line sums[8] = {};
      for (int depth = 0; depth < kDepth; ++depth) {
        Line line;
        std::memcpy(&line, &right[depth][pair / 2 * 8], sizeof line);
#pragma GCC unroll 8
        for (int row = 0; row < 8; ++row) sums[row] += left[depth][pair % 2 * 8 + row] * line;
      }
      const auto products = std::bit_cast<PerLane<std::array<float, 2>>>(sums);
      for (int odd = 0; odd < 2; ++odd) {
        auto results = adds ? std::bit_cast<PerLane<float>>(warp.row(d[2 * pair + odd])) : PerLane<float>{};
        for (int lane = 0; lane < kLanes; ++lane) results[lane] += products[lane][odd];
        warp.row(d[2 * pair + odd]) = std::bit_cast<Row>(results);
      }
    }
  };
}

void take_warpgroup(Decoder& decoder) {
  decoder.require({"sync", "aligned"});
  decoder.require_sm_90a();
  decoder.instruction.flow = Flow::kWholeWarp;
}

Action wgmma(Decoder& decoder) {
  enum { kMultiply, kFence, kCommit, kWait };
  take_warpgroup(decoder);
  const int kind = decoder.choose({"mma_async", "fence", "commit_group", "wait_group"});
  if (kind == kMultiply) {
    const bool brain = decoder.choose({"f16", "bf16"});
    decoder.require({"f32", brain ? "bf16" : "f16"});
    return brain ? multiply<kBrain>(decoder) : multiply<kHalf>(decoder);
  }
  return [=, groups_left = kind == kWait ? decoder.literal() : 0](Warp& warp, LaneMask) {
    warp.block.keep_in_step(warp);
    if (kind == kFence) warp.register_rules.fence();
    if (kind == kCommit) warp.register_rules.commit();
    if (kind == kWait) warp.register_rules.wait(groups_left), end_async_reads(warp);
  };
}

Action set_register_limit(Decoder& decoder) {
  take_warpgroup(decoder);
  decoder.require({"u32"});
  const bool raises = decoder.choose({"dec", "inc"});
  const uint32_t limit = decoder.literal();
  if (limit < 24 || limit > 256 || limit % 8) decoder.reject("unknown register count");
  return [=](Warp& warp, LaneMask) {
    warp.block.keep_in_step(warp);
    if (raises ? limit < warp.register_limit : limit > warp.register_limit) {
      throw Fault{"invalid setmaxnreg", concat("the warp has ", warp.register_limit, " registers"), kWholeWarp};
    }
    warp.block.set_register_limit(warp, limit);
  };
}

}  // namespace

InstructionSet warpgroup_instructions() { return {{"wgmma", wgmma}, {"setmaxnreg", set_register_limit}}; }

}  // namespace emulator
