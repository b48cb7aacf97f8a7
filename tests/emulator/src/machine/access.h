// The one way from an instruction to memory: every access is checked, and counted if a profile is open.
#pragma once

#include "machine/block.h"

namespace emulator {

// Where a space appears among generic addresses. No host address has these high bits.
constexpr uint64_t window_of(Space space) {
  return space == Space::kGlobal || space == Space::kConst ? 0 : static_cast<uint64_t>(space) << 56;
}

constexpr Space space_of(uint64_t generic_address) {
  for (Space space : {Space::kShared, Space::kLocal, Space::kParam}) {
    if (generic_address >> 32 == window_of(space) >> 32) return space;
  }
  return Space::kGlobal;
}

struct Access {
  Space space;
  Use use;
  uint32_t bytes;
  uint32_t alignment = bytes;
  bool by_whole_warp = false;
  bool also_reads = false;  // an atomic
};

// The bytes that the lane may now read or write.
uint8_t* touch(Warp& warp, int lane, const Access& access, uint64_t address);

// The 16 bytes of shared memory that a wgmma may now read, and goes on reading until the warp has waited for its group.
const uint8_t* begin_async_read(Warp& warp, uint32_t address);
void end_async_reads(Warp& warp);

}  // namespace emulator
