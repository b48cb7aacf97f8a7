// The running block. A launch has one, which plays each block of the grid in turn.
#pragma once

#include <array>
#include <vector>

#include "checks/races.h"
#include "machine/global_memory.h"
#include "machine/launch.h"
#include "machine/profile.h"
#include "machine/warp.h"

namespace emulator {

struct Block {
  static constexpr uint32_t kBarriers = 16;
  static constexpr uint32_t kAllThreads = 0;

  Block(const Kernel& kernel, const Launch& launch, Profile* profile);

  void run(const Dim3& position, const std::vector<uint32_t>& warp_order);
  void arrive(Warp& warp, uint32_t barrier, uint32_t expected_threads, LaneMask votes, bool waits);

  const Kernel& kernel;
  const Launch& launch;
  Profile* const profile;
  BlockOrder order;
  GridOrder grid_order{order};
  RaceDetector shared_races{"shared memory race", order, grid_order};
  RaceDetector global_races{"global memory race", order, grid_order};
  std::vector<uint8_t> shared_memory;
  std::vector<Warp> warps;

  Dim3 position{};
  Warp* running = nullptr;
  const Allocation* recent_allocation = nullptr;
  uint64_t executed = 0;  // warp instructions
  uint64_t polls = 0;     // strong reads since the block last changed memory

 private:
  struct Barrier {
    BlockOrder::Clock clock{};
    uint32_t arrived_warps = 0, waiting_warps = 0, expected_threads = kAllThreads;
    Tally tally;
  };

  void release_if_complete(Barrier& barrier);

  std::array<Barrier, kBarriers> barriers_;
  uint32_t live_warps_ = 0;
};

inline Stamp Warp::stamp(int lane, Use use) const {
  Stamp made;
  made.time = block.order.now(), made.pc = pc, made.warp = index, made.lane = lane, made.use = use;
  return made;
}

}  // namespace emulator
