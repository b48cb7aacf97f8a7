// The running block. A launch has one, which plays each block of the grid in turn.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "checks/races.h"
#include "machine/global_memory.h"
#include "machine/launch.h"
#include "machine/mbarrier.h"
#include "machine/profile.h"
#include "machine/warp.h"

namespace emulator {

struct Block {
  static constexpr uint32_t kBarriers = 16;
  static constexpr uint32_t kAllThreads = 0;

  Block(const Kernel& kernel, const Launch& launch, Profile* profile);

  void run(const Dim3& position, const std::vector<uint32_t>& warp_order);
  void arrive(Warp& warp, uint32_t barrier, uint32_t expected_threads, LaneMask votes, bool waits);
  void poll(int lane);
  // A warpgroup's warps must run the same instructions of sm_90a, in the same order and on the same descriptors.
  void keep_in_step(Warp& warp, uint64_t a = 0, uint64_t b = 0);
  // The warp waits until others have given up the registers that it asks for.
  void set_register_limit(Warp& warp, uint32_t limit);

  const Kernel& kernel;
  const Launch& launch;
  Profile* const profile;
  BlockOrder order;
  GridOrder grid_order{order};
  RaceDetector shared_races{"shared memory race", order, grid_order};
  RaceDetector global_races{"global memory race", order, grid_order};
  std::vector<uint8_t> shared_memory;
  std::map<uint32_t, Mbarrier> mbarriers;  // by address
  std::vector<Warp> warps;

  Dim3 position{};
  Warp* running = nullptr;
  const Allocation* recent_allocation = nullptr;
  uint64_t executed = 0;  // warp instructions
  uint64_t polls = 0;     // strong reads since the block last changed memory

 private:
  struct Barrier {
    BlockOrder::Knowledge known;
    uint32_t arrived_warps = 0, waiting_warps = 0, expected_threads = kAllThreads;
    Tally tally;
  };

  using GroupStep = std::array<uint64_t, 3>;

  void release_if_complete(Barrier& barrier);
  void check_warpgroups_finished();

  std::array<Barrier, kBarriers> barriers_;
  std::array<std::vector<GroupStep>, kMaxWarps / kGroupWarps> group_steps_;
  std::vector<std::pair<Warp*, uint32_t>> register_requests_;
  int64_t spare_registers_ = 0;
  uint32_t live_warps_ = 0;
};

inline Stamp Warp::stamp(int lane, Use use) const {
  Stamp made;
  made.time = block.order.now(), made.pc = pc, made.warp = index, made.lane = lane, made.use = use;
  return made;
}

}  // namespace emulator
