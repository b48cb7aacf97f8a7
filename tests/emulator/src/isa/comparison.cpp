// Comparisons, and selection by their results.
#include "isa/float_formats.h"
#include "isa/lanewise.h"

namespace emulator {
namespace {

// A comparison is the set of these outcomes for which it holds.
enum Outcome : uint32_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

uint32_t take_outcomes(Decoder& decoder) {
  if (const auto position = decoder.take_any({"lo", "ls", "hi", "hs"})) {
    return std::array<uint32_t, 4>{kLess, kLess | kEqual, kGreater, kGreater | kEqual}[*position];
  }
  // In the order of the sets' values, from 1.
  return 1 +
         decoder.choose({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
}

class Comparison {
 public:
  explicit Comparison(Decoder& decoder)
      : type(decoder.type()),
        outcomes_(take_outcomes(decoder)),
        flushes_(decoder.take("ftz")),
        combination_(decoder.take_any({"and", "or", "xor"})),
        a_(decoder.source(type)),
        b_(decoder.source(type)),
        other_(combination_ ? decoder.source(kPred) : Register{}) {}

  // 0 or 1 in each lane, for one element of a packed type.
  Row test(const Warp& warp, int element, bool inverts = false) const {
    Row holds = outcomes(warp, element);
    for (uint32_t& value : holds) value = ((value & outcomes_) != 0) ^ inverts;
    if (!combination_) return holds;
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t own = holds[lane], other = warp.get<bool>(other_, lane);
      holds[lane] = std::array{own & other, own | other, own ^ other}[*combination_];
    }
    return holds;
  }

  const Type type;

 private:
  template <class Read>
  Row compare(Read read) const {
    Row result;
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto a = read(a_, lane), b = read(b_, lane);
      result[lane] = a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
    }
    return result;
  }

  template <class T>
  Row compare_as(const Warp& warp) const {
    return compare([&](Register reg, int lane) { return warp.get<T>(reg, lane); });
  }

  Row outcomes(const Warp& warp, int element) const {
    if (!type.is_float()) {
      if (type.bits == 16) return type.is_signed() ? compare_as<int16_t>(warp) : compare_as<uint16_t>(warp);
      if (type.bits == 32) return type.is_signed() ? compare_as<int32_t>(warp) : compare_as<uint32_t>(warp);
      return type.is_signed() ? compare_as<int64_t>(warp) : compare_as<uint64_t>(warp);
    }
    if (type.bits == 64) return compare_as<double>(warp);
    if (type.bits == 32 && !flushes_) return compare_as<float>(warp);
    return compare([&, format = format_of(type)](Register reg, int lane) {
      const uint32_t bits = warp.get<uint32_t>(reg, lane) >> 16 * element;
      return format.decode(flushes_ ? format.flush(bits) : bits);
    });
  }

  uint32_t outcomes_;
  bool flushes_;
  std::optional<int> combination_;
  Register a_, b_, other_;
};

Action set_predicate(Decoder& decoder) {
  const Register target = decoder.target(kPred);
  const std::optional<Register> second = decoder.paired_predicate();
  return [=, comparison = Comparison(decoder)](Warp& warp, LaneMask lanes) {
    const Row holds = comparison.test(warp, 0);
    // The second predicate is for the upper element of a packed type, and otherwise for the opposite comparison.
    const bool packed = comparison.type.count == 2;
    if (second) warp.set(*second, comparison.test(warp, packed, !packed), lanes);
    warp.set(target, holds, lanes);
  };
}

Action set_value(Decoder& decoder) {
  const Type type = decoder.type();
  const Register target = decoder.target(type);
  const Comparison comparison(decoder);
  const int count = comparison.type.count;
  const uint32_t truth = type.is_float() ? format_of(type).encode(1) : count == 2 ? 0xffff : ~0u;
  return [=](Warp& warp, LaneMask lanes) {
    Row result{};
    for (int element = 0; element < count; ++element) {
      const Row holds = comparison.test(warp, element);
      for (int lane = 0; lane < kLanes; ++lane) result[lane] |= holds[lane] * truth << 16 * element;
    }
    warp.set(target, result, lanes);
  };
}

template <class T>
Action select_as(Decoder& decoder) {
  return lanewise(decoder, [](T a, T b, uint32_t condition) { return condition & 1 ? a : b; });
}

Action select(Decoder& decoder) {
  if (const Operand* condition = decoder.peek_operand(3); condition && condition->negated)
    decoder.reject("unknown form");
  if (decoder.take("f32")) return select_as<float>(decoder);
  if (decoder.take("f64")) return select_as<double>(decoder);
  return by_width(decoder, [&]<class T>(T) { return select_as<T>(decoder); });
}

Action test_property(Decoder& decoder) {
  decoder.require({"f32"});
  const int property = decoder.choose({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  return lanewise(decoder, [=](float a) -> uint32_t {
    const bool subnormal = std::fpclassify(a) == FP_SUBNORMAL, finite = std::isfinite(a);
    return std::array{finite, std::isinf(a), !std::isnan(a), std::isnan(a), finite && !subnormal, subnormal}[property];
  });
}

}  // namespace

InstructionSet comparison_instructions() {
  return {{"setp", set_predicate}, {"set", set_value}, {"selp", select}, {"testp", test_property}};
}

}  // namespace emulator
