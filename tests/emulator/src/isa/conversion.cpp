// cvt.
#include "isa/float_formats.h"
#include "isa/lanewise.h"

namespace emulator {
namespace {

using Bits = PerLane<uint64_t>;

// Integers of up to 64 bits, and every float, are exact in it.
using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);

std::pair<Exact, Exact> range_of(const Type& type) {
  const uint64_t largest = ~0ull >> (64 - type.bits + type.is_signed());
  return {type.is_signed() ? -Exact(largest) - 1 : 0, largest};
}

Exact integer_value(uint64_t bits, const Type& type) {
  return type.is_signed() ? Exact(static_cast<int64_t>(extend(bits, type))) : Exact(extend(bits, type));
}

uint64_t clamped_bits(Exact value, const Type& type) {
  const auto [lowest, largest] = range_of(type);
  value = std::clamp(value, lowest, largest);
  return value < 0 ? static_cast<int64_t>(value) : static_cast<uint64_t>(value);
}

double round_to_integer(double value, Rounding rounding) {
  if (rounding == Rounding::kNearestEven) return std::nearbyint(value);
  if (rounding == Rounding::kTowardZero) return std::trunc(value);
  return rounding == Rounding::kDown ? std::floor(value) : std::ceil(value);
}

struct Conversion {
  explicit Conversion(Decoder& decoder) : to(decoder.type()), from(decoder.type()) {
    const std::optional<int> whole = decoder.take_any({"rni", "rzi", "rmi", "rpi"});
    to_integer = whole.has_value();
    rounding = whole ? static_cast<Rounding>(*whole) : take_rounding(decoder);
    flushes = decoder.take("ftz"), saturates = decoder.take("sat");
    stays_finite = decoder.take("satfinite"), relu = decoder.take("relu");
  }

  double read_float(uint64_t bits) const {
    if (from.bits == 64) return std::bit_cast<double>(bits);
    return from_format.decode(flushes && from.bits == 32 ? kSingle.flush(bits) : bits);
  }

  // The nearest double would be rounded a second time. Its neighbour with an odd last bit remembers what was lost.
  double read_integer(uint64_t bits) const {
    const Exact exact = integer_value(bits, from);
    const double near = exact;
    if (near == exact) return near;
    const double other = std::nextafter(near, exact > near ? INFINITY : -INFINITY);
    if (to.bits < 64) return std::bit_cast<uint64_t>(near) & 1 ? near : other;
    if (rounding == Rounding::kNearestEven) return near;
    const bool up = rounding == Rounding::kUp || (rounding == Rounding::kTowardZero && exact < 0);
    return up ? std::max(near, other) : std::min(near, other);
  }

  uint64_t operator()(uint64_t bits) const {
    if (!from.is_float() && !to.is_float()) return clamped_bits(integer_value(bits, from), to);
    double value = from.is_float() ? read_float(bits) : read_integer(bits);
    if (to_integer) value = round_to_integer(value, rounding);
    if (!to.is_float()) {
      if (!std::isnan(value)) return clamped_bits(value, to);
      return from.bits == 64 || to.bits == 64 ? extend(1ull << (to.bits - 1), to) : 0;
    }
    if (saturates) value = saturate(value);
    if (relu && value <= 0) value = 0;
    if (to.bits == 64) return std::bit_cast<uint64_t>(value);
    const uint32_t result = to_format.encode(value, rounding, stays_finite);
    return flushes && to.bits == 32 ? kSingle.flush(result) : result;
  }

  const Type to, from;
  const FloatFormat to_format = format_of(to), from_format = format_of(from);
  Rounding rounding;
  bool to_integer, flushes, saturates, stays_finite, relu;
};

Action resize_integer(Register target, const Type& to, Register source, const Type& from) {
  return [=](Warp& warp, LaneMask lanes) {
    Bits values = warp.get_bits(source);
    for (uint64_t& value : values) value = extend(extend(value, from), to);
    warp.set_bits(target, values, lanes);
  };
}

// Two saturated integers in the low bits, below what is left of a third operand.
Action pack_integers(Decoder& decoder) {
  decoder.require({"sat"});
  const Type to = decoder.type();
  decoder.require({"s32"});
  const auto pair = [=](int32_t a, int32_t b) -> uint32_t {
    const uint32_t mask = (1u << to.bits) - 1;
    return (clamped_bits(a, to) & mask) << to.bits | (clamped_bits(b, to) & mask);
  };
  if (to.bits == 16) return lanewise(decoder, pair);
  decoder.require({"b32"});
  return lanewise(decoder, [=](int32_t a, int32_t b, uint32_t rest) { return rest << 16 | pair(a, b); });
}

Action convert(Decoder& decoder) {
  if (decoder.take("pack")) return pack_integers(decoder);
  const Conversion conversion(decoder);
  const Type &to = conversion.to, &from = conversion.from;
  if (from.count > to.count || std::max(to.bytes(), from.bytes()) > 8) decoder.reject("unknown form");
  const Register target = decoder.target(to), upper = decoder.source(from);
  if (!to.is_float() && !from.is_float() && !conversion.saturates) return resize_integer(target, to, upper, from);

  const Register lower = to.count > from.count ? decoder.source(from) : upper;
  return [=](Warp& warp, LaneMask lanes) {
    Bits results = warp.get_bits(lower);
    for (int lane : each(lanes)) results[lane] = conversion(results[lane]);
    if (conversion.to.count == 2) {
      const Bits uppers = warp.get_bits(upper);
      const int shift = conversion.from.count == 2 ? conversion.from.bits : 0;
      for (int lane : each(lanes)) results[lane] |= conversion(uppers[lane] >> shift) << conversion.to.bits;
    }
    warp.set_bits(target, results, lanes);
  };
}

}  // namespace

InstructionSet conversion_instructions() { return {{"cvt", convert}}; }

}  // namespace emulator
