// Logic, shifts and bit fields.
#include <algorithm>

#include "isa/lanewise.h"

namespace emulator {
namespace {

constexpr uint64_t low_bits(uint32_t count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

template <class Operation>
Action logic(Decoder& decoder) {
  if (decoder.take("pred")) return lanewise(decoder, [](bool a, bool b) -> uint32_t { return Operation()(a, b); });
  return by_width(decoder,
                  [&]<class T>(T) { return lanewise(decoder, [](T a, T b) -> T { return Operation()(a, b); }); });
}

Action invert(Decoder& decoder) {
  if (decoder.take("pred")) return lanewise(decoder, [](bool a) -> uint32_t { return !a; });
  return by_width(decoder, [&]<class T>(T) { return lanewise(decoder, [](T a) -> T { return ~a; }); });
}

Action lookup_logic(Decoder& decoder) {
  decoder.require({"b32"});
  return lanewise(decoder, [](uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
    uint32_t result = 0;
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) {
      result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
  });
}

Action shift_left(Decoder& decoder) {
  return by_width(decoder, [&]<class T>(T) {
    return lanewise(decoder, [](T a, uint32_t count) -> T { return count < kBitsOf<T> ? a << count : 0; });
  });
}

Action shift_right(Decoder& decoder) {
  return by_integer_type(decoder, [&]<class T>(T) {
    return lanewise(decoder, [](T a, uint32_t count) -> T {
      return count < kBitsOf<T> || std::is_signed_v<T> ? a >> std::min(count, kBitsOf<T> - 1) : 0;
    });
  });
}

// A shift count or position under .wrap or .clamp.
auto take_limit(Decoder& decoder) {
  const bool clamps = decoder.choose({"wrap", "clamp"});
  return [=](uint32_t count) { return clamps ? std::min(count, 32u) : count & 31; };
}

Action funnel_shift(Decoder& decoder) {
  decoder.require({"b32"});
  const bool right = decoder.choose({"l", "r"});
  return lanewise(decoder, [=, limit = take_limit(decoder)](uint32_t low, uint32_t high, uint32_t count) -> uint32_t {
    return (uint64_t{high} << 32 | low) >> (right ? limit(count) : 32 - limit(count));
  });
}

Action bit_mask(Decoder& decoder) {
  decoder.require({"b32"});
  return lanewise(decoder, [limit = take_limit(decoder)](uint32_t position, uint32_t length) -> uint32_t {
    return low_bits(limit(length)) << limit(position);
  });
}

Action extract_field(Decoder& decoder) {
  return by_integer_type(decoder, [&]<class T>(T) {
    return lanewise(decoder, [](T a, uint8_t position, uint8_t length) -> T {
      if (length == 0 || (position >= kBitsOf<T> && !std::is_signed_v<T>)) return 0;
      const T field = a >> std::min<uint32_t>(position, kBitsOf<T> - 1);
      const int spare = kBitsOf<T> - std::min<uint32_t>(length, kBitsOf<T>);
      return static_cast<T>(field << spare) >> spare;
    });
  });
}

Action insert_field(Decoder& decoder) {
  return by_width(decoder, [&]<class T>(T) {
    return lanewise(decoder, [](T field, T base, uint8_t position, uint8_t length) -> T {
      if (position >= kBitsOf<T>) return base;
      const T mask = low_bits(length) << position;
      return (base & ~mask) | (field << position & mask);
    });
  });
}

Action permute_bytes(Decoder& decoder) {
  decoder.require({"b32"});
  return lanewise(decoder, [](uint32_t a, uint32_t b, uint32_t selectors) {
    uint32_t result = 0;
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index) {
      const uint32_t selector = selectors >> 4 * index, byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xff;
      result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * index;
    }
    return result;
  });
}

Action count_ones(Decoder& decoder) {
  return by_width(decoder, [&]<class T>(T) { return lanewise(decoder, [](T a) { return std::popcount(a); }); });
}

Action count_leading_zeros(Decoder& decoder) {
  return by_width(decoder, [&]<class T>(T) { return lanewise(decoder, [](T a) { return std::countl_zero(a); }); });
}

Action reverse(Decoder& decoder) {
  return by_width(decoder, [&]<class T>(T) {
    return lanewise(decoder, [](T a) {
      T result = 0;
      for (uint32_t bit = 0; bit < kBitsOf<T>; ++bit) result = result << 1 | (a >> bit & 1);
      return result;
    });
  });
}

Action find_top_bit(Decoder& decoder) {
  const bool from_top = decoder.take("shiftamt");
  return by_integer_type(decoder, [&]<class T>(T) {
    return lanewise(decoder, [=](T a) -> uint32_t {
      const uint32_t zeros = std::countl_zero<std::make_unsigned_t<T>>(std::cmp_less(a, 0) ? ~a : a);
      return zeros == kBitsOf<T> ? ~0u : from_top ? zeros : kBitsOf<T> - 1 - zeros;
    });
  });
}

}  // namespace

InstructionSet bit_instructions() {
  return {{"and", logic<std::bit_and<>>},
          {"or", logic<std::bit_or<>>},
          {"xor", logic<std::bit_xor<>>},
          {"not", invert},
          {"lop3", lookup_logic},
          {"shl", shift_left},
          {"shr", shift_right},
          {"shf", funnel_shift},
          {"bmsk", bit_mask},
          {"bfe", extract_field},
          {"bfi", insert_field},
          {"prmt", permute_bytes},
          {"popc", count_ones},
          {"clz", count_leading_zeros},
          {"brev", reverse},
          {"bfind", find_top_bit}};
}

}  // namespace emulator
