// Moves between registers, and between address spaces.
#include "isa/lanewise.h"
#include "machine/access.h"

namespace emulator {
namespace {

size_t group_size(const Operand* operand) { return operand ? operand->terms.size() : 1; }

// Either side may be a { } group, whose members are the equal parts of the value, lowest first.
Action move(Decoder& decoder) {
  const Type type = decoder.type();
  const auto part_type = [&](size_t parts) {
    return parts == 1 ? type : Type{"", Type::kUnsigned, static_cast<int>(8 * type.bytes() / parts)};
  };
  const size_t target_count = group_size(decoder.peek_operand(0)), source_count = group_size(decoder.peek_operand(1));
  const std::vector<Register> targets = decoder.targets(part_type(target_count), target_count);
  const std::vector<Register> sources = decoder.sources(part_type(source_count), source_count);
  if (type.kind == Type::kPredicate && sources[0].negated) decoder.reject("unknown form");

  // The value travels in pieces that lie within one word on both sides.
  const int bits = 8 * type.bytes(), target_bits = bits / target_count, source_bits = bits / source_count;
  const int piece = std::min({target_bits, source_bits, 32});
  if (piece < 8) decoder.reject("unknown form");
  decoder.instruction.renames = bits == 32 && piece == 32;
  return [=](Warp& warp, LaneMask lanes) {
    Row word{};
    for (int at = 0; at < bits; at += piece) {
      const int from = at % source_bits, to = at % target_bits;
      const Row& source = warp.row(sources[at / source_bits].word(from / 32));
      const uint32_t mask = ~0u >> (32 - piece), kept = to % 32 ? ~0u : 0;
      for (int lane = 0; lane < kLanes; ++lane) {
        word[lane] = (word[lane] & kept) | (source[lane] >> from % 32 & mask) << to % 32;
      }
      const bool full = (to + piece) % 32 == 0 || to + piece == target_bits;
      if (full) warp.set(targets[at / target_bits].word(to / 32), word, lanes);
    }
  };
}

Action convert_address(Decoder& decoder) {
  decoder.require({"u64"});
  const uint64_t window = window_of(decoder.space()), offset = decoder.take("to") ? -window : window;
  return lanewise(decoder, [=](uint64_t address) { return address + offset; });
}

Action is_in_space(Decoder& decoder) {
  return lanewise(decoder, [space = decoder.space()](uint64_t address) { return space_of(address) == space; });
}

}  // namespace

InstructionSet move_instructions() { return {{"mov", move}, {"cvta", convert_address}, {"isspacep", is_in_space}}; }

}  // namespace emulator
