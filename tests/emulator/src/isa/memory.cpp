// Loads, stores, atomics and fences.
#include <cstring>

#include "isa/addressing.h"
#include "isa/float_formats.h"

namespace emulator {
namespace {

constexpr uint32_t kMaxAccessBytes = 32;

struct Semantics {
  explicit Semantics(Decoder& decoder) {
    decoder.take("weak");
    const bool both = decoder.take_any({"acq_rel", "sc"}).has_value();
    acquires = both || decoder.take("acquire");
    releases = both || decoder.take("release");
    strong = acquires || releases || decoder.take_any({"relaxed", "volatile"});
    spans_blocks = decoder.take_any({"cta", "cluster", "gpu", "gl", "sys"}).value_or(2) >= 2;
  }

  void after_read(Warp& warp, int lane, Space space, uint64_t address) const {
    warp.block.poll(lane);
    if (links_blocks(space, address))
      warp.block.grid_order.strong_read(warp.stamp(lane, Use::kRead), address, acquires);
  }

  void after_write(Warp& warp, int lane, Space space, uint64_t address) const {
    if (links_blocks(space, address))
      warp.block.grid_order.strong_write(warp.stamp(lane, Use::kWrite), address, releases);
  }

  bool links_blocks(Space space, uint64_t address) const {
    return spans_blocks && (space == Space::kGeneric ? space_of(address) : space) == Space::kGlobal;
  }

  bool strong, acquires, releases, spans_blocks;
};

// The values that a load or store moves for each lane.
struct Elements {
  explicit Elements(Decoder& decoder) : type(decoder.type()) {
    if (const auto position = decoder.take_any({"v2", "v4", "v8"})) count = 2 << *position;
    if (bytes() > kMaxAccessBytes) decoder.reject("unknown form");
  }

  uint32_t bytes() const { return type.bytes() * count; }

  void unpack(const uint8_t* data, Warp& warp, int lane) const {
    for (const Register& reg : registers) {
      if (type.bytes() == reg.words * 4) {
        for (int word = 0; word < reg.words; ++word) std::memcpy(&warp.row(reg.word(word))[lane], data + 4 * word, 4);
      } else {
        uint64_t bits = 0;
        for (int byte = 0; byte < std::min(type.bytes(), 8); ++byte) bits |= uint64_t{data[byte]} << 8 * byte;
        if (type.bytes() < 8) bits = extend(bits, type);
        for (int word = 0; word < std::min<int>(reg.words, 2); ++word)
          warp.row(reg.word(word))[lane] = bits >> 32 * word;
      }
      data += type.bytes();
    }
  }

  // Writes whole words, so up to three bytes past the end.
  void pack(Warp& warp, int lane, uint8_t* data) const {
    for (const Register& reg : registers) {
      for (int at = 0; at < type.bytes(); at += 4) std::memcpy(data + at, &warp.row(reg.word(at / 4))[lane], 4);
      data += type.bytes();
    }
  }

  Type type;
  uint32_t count = 1;
  std::vector<Register> registers;
};

Action load(Decoder& decoder) {
  const Semantics semantics(decoder);
  Elements elements(decoder);
  const Use use = decoder.take("nc") ? Use::kReadOnly : semantics.strong ? Use::kStrongRead : Use::kRead;
  const Access access{decoder.space(), use, elements.bytes()};
  elements.registers = decoder.targets(elements.type, elements.count);
  const Address address = decoder.address();
  if (take_cache_hints(decoder)) decoder.source(kB64);
  return [=](Warp& warp, LaneMask lanes) {
    const PerLane<uint64_t> addresses = addresses_of(warp, address);
    for (int lane : each(lanes)) {
      elements.unpack(touch(warp, lane, access, addresses[lane]), warp, lane);
      if (semantics.strong) semantics.after_read(warp, lane, access.space, addresses[lane]);
    }
  };
}

Action store(Decoder& decoder) {
  const Semantics semantics(decoder);
  Elements elements(decoder);
  const Access access{decoder.space(), semantics.strong ? Use::kStrongWrite : Use::kWrite, elements.bytes()};
  const Address address = decoder.address();
  elements.registers = decoder.sources(elements.type, elements.count);
  if (take_cache_hints(decoder)) decoder.source(kB64);
  return [=](Warp& warp, LaneMask lanes) {
    const PerLane<uint64_t> addresses = addresses_of(warp, address);
    for (int lane : each(lanes)) {
      uint8_t data[kMaxAccessBytes + 3];
      elements.pack(warp, lane, data);
      std::memcpy(touch(warp, lane, access, addresses[lane]), data, access.bytes);
      if (semantics.strong) semantics.after_write(warp, lane, access.space, addresses[lane]);
    }
    warp.block.polls = 0;
  };
}

enum class Update { kAdd, kMin, kMax, kAnd, kOr, kXor, kIncrement, kDecrement, kExchange, kCompareAndSwap };

uint64_t float_sum(const Type& type, uint64_t a, uint64_t b) {
  if (type.bits == 64) return std::bit_cast<uint64_t>(std::bit_cast<double>(a) + std::bit_cast<double>(b));
  const FloatFormat format = format_of(type);
  uint64_t sum = 0;
  for (int shift = 0; shift < type.bits * type.count; shift += type.bits) {
    sum |= format.encode(double{format.decode(a >> shift)} + format.decode(b >> shift)) << shift;
  }
  return sum;
}

uint64_t updated(Update update, const Type& type, uint64_t old, uint64_t value, uint64_t replacement) {
  const bool is_less = type.is_signed() ? static_cast<int64_t>(old) < static_cast<int64_t>(value) : old < value;
  switch (update) {
    case Update::kAdd:
      return type.is_float() ? float_sum(type, old, value) : old + value;
    case Update::kMin:
      return is_less ? old : value;
    case Update::kMax:
      return is_less ? value : old;
    case Update::kAnd:
      return old & value;
    case Update::kOr:
      return old | value;
    case Update::kXor:
      return old ^ value;
    case Update::kIncrement:
      return is_less ? old + 1 : 0;
    case Update::kDecrement:
      return old == 0 || old > value ? value : old - 1;
    case Update::kExchange:
      return value;
    default:
      return old == value ? replacement : old;
  }
}

template <bool kReturnsOld>
Action atomic(Decoder& decoder) {
  const Semantics semantics(decoder);
  const auto update =
      static_cast<Update>(decoder.choose({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"}));
  const Type type = decoder.type();
  if (type.bytes() > 8 || (type.is_float() && update != Update::kAdd)) decoder.reject("unknown form");
  decoder.take("noftz");
  const Access access{.space = decoder.space(),
                      .use = Use::kStrongWrite,
                      .bytes = static_cast<uint32_t>(type.bytes()),
                      .also_reads = true};
  const Register target = kReturnsOld ? decoder.target(type) : Register{};
  const Address address = decoder.address();
  const Register value = decoder.source(type);
  const Register replacement = update == Update::kCompareAndSwap ? decoder.source(type) : value;
  if (take_cache_hints(decoder)) decoder.source(kB64);
  return [=](Warp& warp, LaneMask lanes) {
    const auto addresses = addresses_of(warp, address), values = warp.get_bits(value),
               replacements = warp.get_bits(replacement);
    PerLane<uint64_t> olds{};
    for (int lane : each(lanes)) {
      uint8_t* data = touch(warp, lane, access, addresses[lane]);
      std::memcpy(&olds[lane], data, access.bytes);
      const uint64_t old = extend(olds[lane], type);
      const uint64_t result = updated(update, type, old, extend(values[lane], type), replacements[lane]);
      std::memcpy(data, &result, access.bytes);
      if (extend(result, type) != old) warp.block.polls = 0;
      if (kReturnsOld) semantics.after_read(warp, lane, access.space, addresses[lane]);
      semantics.after_write(warp, lane, access.space, addresses[lane]);
    }
    if (kReturnsOld) warp.set_bits(target, olds, lanes);
  };
}

Action proxy_fence(Decoder& decoder) {
  decoder.require({"async"});
  decoder.take("shared::cta");
  decoder.require_architecture(90);
  return [](Warp& warp, LaneMask) { warp.block.order.fence_proxy(warp.index); };
}

Action fence(Decoder& decoder) {
  if (decoder.take("proxy")) return proxy_fence(decoder);
  return [semantics = Semantics(decoder)](Warp& warp, LaneMask lanes) {
    if (!semantics.spans_blocks) return;
    const bool unqualified = !semantics.strong;  // membar, or a fence that is .acq_rel by default
    for (int lane : each(lanes)) {
      warp.block.grid_order.fence(warp.stamp(lane, Use::kRead), semantics.acquires || unqualified,
                                  semantics.releases || unqualified);
    }
  };
}

// A prefetch of any address is harmless, and the emulator has no cache.
Action prefetch(Decoder& decoder) {
  decoder.space();
  decoder.choose({"L1", "L2", "L2::evict_last", "L2::evict_normal"});
  decoder.address();
  return [](Warp&, LaneMask) {};
}

Action create_cache_policy(Decoder& decoder) {
  decoder.require({"fractional", "b64"});
  take_cache_hints(decoder);
  decoder.take("L2::evict_unchanged");
  const Register target = decoder.target(kB64);
  if (decoder.peek_operand()) decoder.source(kF32);
  return [=](Warp& warp, LaneMask lanes) { warp.set_bits(target, {}, lanes); };
}

}  // namespace

InstructionSet memory_instructions() {
  return {{"ld", load},           {"ldu", load},          {"st", store},
          {"atom", atomic<true>}, {"red", atomic<false>}, {"fence", fence},
          {"membar", fence},      {"prefetch", prefetch}, {"createpolicy", create_cache_policy}};
}

}  // namespace emulator
