// Floating-point arithmetic. The approximate instructions are as accurate as the host's maths library.
#include <cfenv>

#include "isa/float_formats.h"
#include "isa/lanewise.h"

namespace emulator {
namespace {

struct Form {
  Type type;
  std::vector<Type> source_types;
  Register target;
  std::array<Register, 3> sources;  // the first stands in for those that the instruction lacks
  Rounding rounding;
  bool flushes, saturates, relu;
};

Form take_form(Decoder& decoder, int arity) {
  Form form{.type = decoder.type()};
  form.rounding = take_rounding(decoder);
  form.flushes = decoder.take("ftz"), form.saturates = decoder.take("sat"), form.relu = decoder.take("relu");
  // In mixed precision, as in add.f32.f16, all sources but the last have the second type.
  form.source_types.assign(3, decoder.peek_type() ? decoder.type() : form.type);
  form.source_types[arity - 1] = form.type;
  form.target = decoder.target(form.type);
  for (int index = 0; index < 3; ++index) {
    form.sources[index] = index < arity ? decoder.source(form.source_types[index]) : form.sources[0];
  }
  return form;
}

Action under_rounding(Rounding rounding, Action action) {
  if (rounding == Rounding::kNearestEven) return action;
  const int mode = rounding == Rounding::kTowardZero ? FE_TOWARDZERO
                   : rounding == Rounding::kUp       ? FE_UPWARD
                                                     : FE_DOWNWARD;
  return [=](Warp& warp, LaneMask lanes) {
    std::fesetround(mode);
    action(warp, lanes);
    std::fesetround(FE_TONEAREST);
  };
}

using Floats = PerLane<float>;

// An operation at each precision. Only the common case is compiled into a loop of its own.
struct Operation {
  Floats (*on_floats)(const Floats&, const Floats&, const Floats&);
  double (*on_doubles)(double, double, double);
};

void flush(Floats& values) {
  for (float& value : values) value = std::bit_cast<float>(kSingle.flush(std::bit_cast<uint32_t>(value)));
}

Action single_precision(const Form& form, Operation operation) {
  return [=](Warp& warp, LaneMask lanes) {
    for (int word = 0; word < form.type.count; ++word) {
      std::array<Floats, 3> inputs;
      for (int index = 0; index < 3; ++index) {
        const Row& bits = warp.row(form.sources[index].word(word));
        if (form.source_types[index].bits == 32) {
          inputs[index] = std::bit_cast<Floats>(bits);
        } else {
          const FloatFormat format = format_of(form.source_types[index]);
          for (int lane = 0; lane < kLanes; ++lane) inputs[index][lane] = format.decode(bits[lane]);
        }
        if (form.flushes) flush(inputs[index]);
      }
      Floats results = operation.on_floats(inputs[0], inputs[1], inputs[2]);
      if (form.flushes) flush(results);
      if (form.saturates) std::ranges::transform(results, results.begin(), saturate<float>);
      for (float& result : results) result = std::isnan(result) ? std::bit_cast<float>(kSingle.nan()) : result;
      warp.set(form.target.word(word), std::bit_cast<Row>(results), lanes);
    }
  };
}

Action double_precision(const Form& form, Operation operation) {
  return [=](Warp& warp, LaneMask lanes) {
    PerLane<uint64_t> results{};
    for (int lane : each(lanes)) {
      const auto input = [&](int index) { return warp.get<double>(form.sources[index], lane); };
      results[lane] = std::bit_cast<uint64_t>(operation.on_doubles(input(0), input(1), input(2)));
    }
    warp.set_bits(form.target, results, lanes);
  };
}

Action half_precision(const Form& form, Operation operation) {
  return [=, format = format_of(form.type)](Warp& warp, LaneMask lanes) {
    const auto flushed = [&](uint32_t bits) { return form.flushes ? format.flush(bits) : bits; };
    Row results{};
    for (int lane : each(lanes)) {
      for (int shift = 0; shift < 16 * form.type.count; shift += 16) {
        const auto input = [&](int index) {
          return format.decode(flushed(warp.row(form.sources[index])[lane] >> shift));
        };
        double result = operation.on_doubles(input(0), input(1), input(2));
        if (form.saturates) result = saturate(result);
        if (form.relu && result < 0) result = 0;
        results[lane] |= flushed(format.encode(result, form.rounding)) << shift;
      }
    }
    warp.set(form.target, results, lanes);
  };
}

Action arithmetic(Decoder& decoder, int arity, Operation operation) {
  const Form form = take_form(decoder, arity);
  if (form.type.bits == 16) return half_precision(form, operation);
  if (form.type.bits == 8 || form.relu) decoder.reject("unknown form");
  return under_rounding(form.rounding, (form.type.bits == 32 ? single_precision : double_precision)(form, operation));
}

// Takes a generic lambda of one to three arguments.
template <class Function>
Action arithmetic(Decoder& decoder, Function) {
  constexpr int kArity = std::is_invocable_v<Function, float> ? 1 : std::is_invocable_v<Function, float, float> ? 2 : 3;
  static constexpr auto call = []<class T>(T a, [[maybe_unused]] T b, [[maybe_unused]] T c) -> T {
    if constexpr (kArity == 1) return Function()(a);
    if constexpr (kArity == 2) return Function()(a, b);
    if constexpr (kArity == 3) return Function()(a, b, c);
  };
  const auto on_floats = [](const Floats& a, const Floats& b, const Floats& c) {
    Floats results;
    for (int lane = 0; lane < kLanes; ++lane) results[lane] = call(a[lane], b[lane], c[lane]);
    return results;
  };
  return arithmetic(decoder, kArity, {on_floats, call});
}

template <class Function>
Action exact(Decoder& decoder) {
  return arithmetic(decoder, Function());
}

template <class Function>
Action approximate(Decoder& decoder) {
  decoder.take("approx");
  return arithmetic(decoder, Function());
}

Action divide(Decoder& decoder) {
  if (decoder.take("approx")) {
    // The hardware multiplies by a reciprocal, which it flushes to zero.
    return arithmetic(decoder,
                      [](auto a, auto b) { return std::abs(b) > 0x1p126f ? a * std::copysign(0.f, b) : a / b; });
  }
  decoder.take("full");
  return arithmetic(decoder, std::divides<>());
}

template <bool kLarger, bool kKeepsNan>
struct Extreme {
  template <class T>
  T operator()(T a, T b) const {
    const bool first_is_larger = (a > b) | ((a == b) & std::signbit(b));  // +0 beats -0
    const T chosen = first_is_larger == kLarger ? a : b;
    return std::isnan(a) ? (kKeepsNan ? a : b) : std::isnan(b) ? (kKeepsNan ? b : a) : chosen;
  }
};

template <class Pick>
Action extreme_of_two_or_three(Decoder& decoder) {
  if (!decoder.peek_operand(3)) return arithmetic(decoder, Pick());
  return arithmetic(decoder, [](auto a, auto b, auto c) { return Pick()(Pick()(a, b), c); });
}

template <bool kLarger>
Action extreme(Decoder& decoder) {
  return decoder.take("NaN") ? extreme_of_two_or_three<Extreme<kLarger, true>>(decoder)
                             : extreme_of_two_or_three<Extreme<kLarger, false>>(decoder);
}

}  // namespace

InstructionSet float_instructions() {
  const auto fused = [](auto a, auto b, auto c) { return std::fma(a, b, c); };
  return {
      {"add.f", exact<std::plus<>>},
      {"sub.f", exact<std::minus<>>},
      {"mul.f", exact<std::multiplies<>>},
      {"fma.f", exact<decltype(fused)>},
      {"mad.f", exact<decltype(fused)>},
      {"div.f", divide},
      {"min.f", extreme<false>},
      {"max.f", extreme<true>},
      {"neg.f", exact<std::negate<>>},
      {"abs.f", exact<decltype([](auto a) { return std::abs(a); })>},
      {"copysign.f", exact<decltype([](auto sign, auto magnitude) { return std::copysign(magnitude, sign); })>},
      {"rcp.f", approximate<decltype([](auto a) { return 1 / a; })>},
      {"sqrt.f", approximate<decltype([](auto a) { return std::sqrt(a); })>},
      {"rsqrt.f", approximate<decltype([](double a) { return 1 / std::sqrt(a); })>},
      {"ex2.f", approximate<decltype([](auto a) { return std::exp2(a); })>},
      {"lg2.f", approximate<decltype([](auto a) { return std::log2(a); })>},
      {"sin.f", approximate<decltype([](auto a) { return std::sin(a); })>},
      {"cos.f", approximate<decltype([](auto a) { return std::cos(a); })>},
      {"tanh.f", approximate<decltype([](auto a) { return std::tanh(a); })>},
  };
}

}  // namespace emulator
