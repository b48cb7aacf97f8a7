// What the instructions that reach memory have in common.
#pragma once

#include "isa/instruction_set.h"
#include "machine/access.h"

namespace emulator {

inline PerLane<uint64_t> addresses_of(const Warp& warp, const Address& address) {
  PerLane<uint64_t> addresses = warp.get_bits(address.base);
  for (uint64_t& value : addresses) value += address.offset;
  return addresses;
}

// Hints change speed alone. Returns whether one of them brings a last operand, the cache policy.
inline bool take_cache_hints(Decoder& decoder) {
  while (decoder.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::evict_normal", "L1::evict_unchanged",
                           "L1::evict_first", "L1::evict_last", "L1::no_allocate", "L2::evict_normal",
                           "L2::evict_first", "L2::evict_last", "L2::64B", "L2::128B", "L2::256B"})) {
    continue;
  }
  return decoder.take("L2::cache_hint");
}

}  // namespace emulator
