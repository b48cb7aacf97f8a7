// Integer arithmetic.
#include <algorithm>
#include <limits>

#include "isa/lanewise.h"

namespace emulator {
namespace {

template <class T, class Signed, class Unsigned>
using SignedLike = std::conditional_t<std::is_signed_v<T>, Signed, Unsigned>;

template <class T>
using Wide = std::conditional_t<
    sizeof(T) == 2, SignedLike<T, int32_t, uint32_t>,
    std::conditional_t<sizeof(T) == 4, SignedLike<T, int64_t, uint64_t>, SignedLike<T, __int128, unsigned __int128>>>;

template <int kSign>
Action add(Decoder& decoder) {
  if (decoder.take("sat")) {
    decoder.require({"s32"});
    return lanewise(decoder, [](int32_t a, int32_t b) -> int32_t {
      return std::clamp<int64_t>(a + kSign * int64_t{b}, INT32_MIN, INT32_MAX);
    });
  }
  return by_width(decoder, [&]<class T>(T) { return lanewise(decoder, [](T a, T b) -> T { return a + kSign * b; }); });
}

template <bool kAdds, class Result, class T, class Product>
Action product(Decoder& decoder, Product times) {
  if constexpr (kAdds) {
    return lanewise(decoder, [=](T a, T b, Result c) -> Result { return times(a, b) + c; });
  } else {
    return lanewise(decoder, [=](T a, T b) -> Result { return times(a, b); });
  }
}

template <bool kAdds>
Action multiply(Decoder& decoder) {
  enum { kLow, kHigh, kWide };
  const int part = decoder.choose({"lo", "hi", "wide"});
  if (part == kLow) {
    return by_width(decoder, [&]<class T>(T) { return product<kAdds, T, T>(decoder, std::multiplies<T>()); });
  }
  return by_integer_type(decoder, [&]<class T>(T) -> Action {
    if (part == kHigh) return product<kAdds, T, T>(decoder, [](Wide<T> a, Wide<T> b) { return a * b >> kBitsOf<T>; });
    if constexpr (sizeof(T) < 8) return product<kAdds, Wide<T>, T>(decoder, std::multiplies<Wide<T>>());
    decoder.reject("unknown type");
  });
}

template <bool kRemainder>
Action divide(Decoder& decoder) {
  return by_integer_type(decoder, [&]<class T>(T) {
    return lanewise(decoder, [](T a, T b) -> T {
      // The host traps on both of these. PTX leaves the first unspecified.
      if (b == 0) return ~T{};
      if (std::is_signed_v<T> && b == static_cast<T>(-1)) return kRemainder ? 0 : -a;
      return kRemainder ? a % b : a / b;
    });
  });
}

template <bool kLarger>
Action extreme(Decoder& decoder) {
  const bool relu = decoder.take("relu");
  return by_integer_type(decoder, [&]<class T>(T) {
    const T floor = relu ? 0 : std::numeric_limits<T>::min();
    return lanewise(decoder, [=](T a, T b) -> T { return std::max<T>((a > b) == kLarger ? a : b, floor); });
  });
}

Action negate(Decoder& decoder) {
  return by_width(decoder, [&]<class T>(T) { return lanewise(decoder, [](T a) -> T { return -a; }); });
}

Action absolute(Decoder& decoder) {
  return by_width(decoder, [&]<class T>(T) {
    return lanewise(decoder, [](std::make_signed_t<T> a) -> T { return a < 0 ? -a : a; });
  });
}

}  // namespace

InstructionSet integer_instructions() {
  return {{"add", add<1>},        {"sub", add<-1>},      {"mul", multiply<false>}, {"mad", multiply<true>},
          {"div", divide<false>}, {"rem", divide<true>}, {"min", extreme<false>},  {"max", extreme<true>},
          {"neg", negate},        {"abs", absolute}};
}

}  // namespace emulator
