// A barrier in shared memory. A phase ends when all its arrivals are in, and all the bytes that it was told to expect.
#pragma once

#include "checks/block_order.h"

namespace emulator {

struct Mbarrier {
  uint32_t count;
  int64_t pending = count, pending_bytes = 0;
  uint64_t phase = 0;
  BlockOrder::Knowledge arriving{}, completed{};
  uint32_t sleeping_warps = 0;
};

}  // namespace emulator
