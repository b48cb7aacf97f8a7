// Turns a function of one lane's values into an instruction.
#pragma once

#include <utility>

#include "isa/instruction_set.h"
#include "machine/warp.h"

namespace emulator {

template <class T>
constexpr Type kTypeOf = std::is_same_v<T, float>    ? kF32
                         : std::is_same_v<T, double> ? *find_type("f64")
                         : sizeof(T) == 8            ? kB64
                                                     : kB32;

namespace detail {

template <class Function, class Result, class... Arguments, size_t... kIndex>
Action lanewise(Decoder& decoder, Function function, Result (Function::*)(Arguments...) const,
                std::index_sequence<kIndex...>) {
  const Register target = decoder.target(kTypeOf<Result>);
  const std::array<Register, sizeof...(Arguments)> sources{decoder.source(kTypeOf<Arguments>)...};
  return [=](Warp& warp, LaneMask lanes) {
    Row low, high;
    for (int lane = 0; lane < kLanes; ++lane) {
      const Result result = function(warp.get<Arguments>(sources[kIndex], lane)...);
      if constexpr (sizeof(Result) == 8) {
        low[lane] = std::bit_cast<uint64_t>(result), high[lane] = std::bit_cast<uint64_t>(result) >> 32;
      } else if constexpr (sizeof(Result) == 4) {
        low[lane] = std::bit_cast<uint32_t>(result);
      } else {
        low[lane] = result;
      }
    }
    warp.set(target, low, lanes);
    if constexpr (sizeof(Result) == 8) warp.set(target.word(1), high, lanes);
  };
}

template <class Function, class Result, class... Arguments>
auto argument_indices(Result (Function::*)(Arguments...) const) {
  return std::index_sequence_for<Arguments...>();
}

}  // namespace detail

// Takes a target, and a source for each of the function's arguments. The function also runs on inactive lanes, so that
// the loop vectorises: it must accept any values.
template <class Function>
Action lanewise(Decoder& decoder, Function function) {
  return detail::lanewise(decoder, function, &Function::operator(), detail::argument_indices(&Function::operator()));
}

// Calls `make` with a value of the unsigned C++ type as wide as the instruction's, for results that ignore the sign.
template <class Make>
Action by_width(Decoder& decoder, Make make) {
  const Type type = decoder.type();
  if (type.bits < 16 || type.bits > 64) decoder.reject("unknown type");
  return type.bytes() == 2 ? make(uint16_t{}) : type.bytes() == 4 ? make(uint32_t{}) : make(uint64_t{});
}

// The same with the instruction's own integer type.
template <class Make>
Action by_integer_type(Decoder& decoder, Make make) {
  const Type* type = decoder.peek_type();
  if (!type || type->is_float()) decoder.reject("unknown type");
  return by_width(decoder, [&]<class T>(T) { return type->is_signed() ? make(std::make_signed_t<T>{}) : make(T{}); });
}

template <class T>
constexpr uint32_t kBitsOf = 8 * sizeof(T);

}  // namespace emulator
