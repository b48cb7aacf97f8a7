// Narrow floating-point formats, and rounding.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "ptx/decoder.h"

namespace emulator {

enum class Rounding { kNearestEven, kTowardZero, kDown, kUp };

inline Rounding take_rounding(Decoder& decoder) {
  return static_cast<Rounding>(decoder.take_any({"rn", "rz", "rm", "rp"}).value_or(0));
}

struct FloatFormat {
  int exponent_bits, fraction_bits;
  bool has_infinity = true;

  constexpr int bits() const { return 1 + exponent_bits + fraction_bits; }
  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr uint32_t sign() const { return 1u << (exponent_bits + fraction_bits); }
  constexpr uint32_t nan() const { return sign() - 1; }
  constexpr uint32_t largest() const { return (has_infinity ? sign() - (1u << fraction_bits) : nan()) - 1; }

  // Ignores the bits above the sign. Free of branches, so that it vectorises.
  float decode(uint32_t bits) const {
    const uint32_t magnitude = bits & nan(), aligned = magnitude << (23 - fraction_bits);
    uint32_t result = aligned;
    if (exponent_bits < 8) {
      const float unit = std::bit_cast<float>((128 - bias() - fraction_bits) << 23);
      const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * unit);
      result = magnitude >> fraction_bits ? aligned + ((127 - bias()) << 23) : subnormal;
      result = magnitude > largest() ? aligned | 0x7f800000 : result;
    }
    return std::bit_cast<float>(result | (bits & sign()) << (31 - exponent_bits - fraction_bits));
  }

  uint32_t encode(double value, Rounding rounding = Rounding::kNearestEven, bool saturates = false) const {
    if (std::isnan(value)) return nan();
    const uint64_t bits = std::bit_cast<uint64_t>(value), implicit_one = 1ull << 52;
    const bool negative = bits >> 63;
    const int exponent = static_cast<int>(bits >> 52 & 0x7ff) - 1023 + bias();
    const uint64_t significand = (bits & (implicit_one - 1)) | (value != 0 ? implicit_one : 0);
    const int dropped = std::min(52 - fraction_bits + std::max(1 - exponent, 0), 63);
    const uint64_t kept = significand >> dropped, rest = significand - (kept << dropped), half = 1ull << (dropped - 1);

    const bool nearest = rounding == Rounding::kNearestEven;
    const bool outward = rounding == (negative ? Rounding::kDown : Rounding::kUp);
    const bool increments = nearest ? rest + (kept & 1) > half : outward && rest;
    uint64_t magnitude = (static_cast<uint64_t>(std::max(exponent - 1, 0)) << fraction_bits) + kept + increments;
    if (magnitude > largest()) magnitude = largest() + (!saturates && (nearest || outward || std::isinf(value)));
    return magnitude | (negative ? sign() : 0);
  }

  uint32_t flush(uint32_t bits) const { return (bits & nan()) >> fraction_bits ? bits : bits & sign(); }
};

inline constexpr FloatFormat kSingle{8, 23}, kHalf{5, 10}, kBrain{8, 7}, kE5m2{5, 2}, kE4m3{4, 3, false};

// Not for f64.
inline FloatFormat format_of(const Type& type) {
  if (type.bits == 8) return type.name == "e4m3x2" ? kE4m3 : kE5m2;
  if (type.bits == 16) return type.name.starts_with("bf") ? kBrain : kHalf;
  return kSingle;
}

// The .sat modifier, under which NaN becomes 0.
template <class T>
T saturate(T value) {
  return value > 0 ? std::min<T>(value, 1) : 0;
}

}  // namespace emulator
