#include "machine/block.h"

#include <utility>

namespace emulator {
namespace {

constexpr uint64_t kMaxInstructionsRun = 500'000'000, kMaxPolls = 1 << 20;

}  // namespace

Block::Block(const Kernel& kernel, const Launch& launch, Profile* profile)
    : kernel(kernel),
      launch(launch),
      profile(profile),
      order((volume(launch.block) + kLanes - 1) / kLanes),
      shared_memory(launch.shared_bytes ? kernel.dynamic_shared_offset + launch.shared_bytes
                                        : kernel.static_shared_bytes) {
  warps.reserve(order.warps());
  for (int index = 0; index < order.warps(); ++index) warps.emplace_back(*this, index);
}

void Block::run(const Dim3& at, const std::vector<uint32_t>& warp_order) {
  position = at;
  executed = polls = 0;
  barriers_ = {}, group_steps_ = {}, spare_registers_ = 0;
  mbarriers.clear();
  live_warps_ = ~0u >> (kMaxWarps - warps.size());
  order.begin_block();
  grid_order.begin_block();
  shared_races.clear();
  for (Warp& warp : warps) warp.begin_block();

  while (live_warps_) {
    bool stuck = true;
    for (uint32_t index : warp_order) {
      if (!warps[index].live || warps[index].at_barrier) continue;
      stuck = false;
      running = &warps[index];
      running->run();
      if (executed > kMaxInstructionsRun) throw Fault{"endless loop", "the block does not finish", kWholeWarp};
      if (running->live) continue;
      live_warps_ &= ~(1u << index);
      for (Barrier& barrier : barriers_) release_if_complete(barrier);
    }
    if (stuck) {
      running = &warps[std::countr_zero(live_warps_)];
      --running->pc;
      throw Fault{"deadlock", "every warp waits at a barrier that cannot complete", kWholeWarp};
    }
  }
  check_warpgroups_finished();
}

void Block::poll(int lane) {
  if (++polls > kMaxPolls) {
    throw Fault{"deadlock", "the block polls memory that does not change; blocks run one at a time", lane};
  }
}

void Block::keep_in_step(Warp& warp, uint64_t a, uint64_t b) {
  std::vector<GroupStep>& steps = group_steps_[warp.index / kGroupWarps];
  const GroupStep step{warp.pc, a, b};
  if (warp.group_steps == steps.size()) steps.push_back(step);
  if (steps[warp.group_steps++] != step || size_t(warp.index | (kGroupWarps - 1)) >= warps.size()) {
    throw Fault{"divergent warpgroup", "its four warps do not all run this, on the same descriptors", kWholeWarp};
  }
}

void Block::check_warpgroups_finished() {
  for (Warp& warp : warps) {
    const std::vector<GroupStep>& steps = group_steps_[warp.index / kGroupWarps];
    if (warp.group_steps < steps.size()) {
      running = &warp, warp.pc = steps[warp.group_steps][0];
      throw Fault{"divergent warpgroup", "the warp exits without running this", kWholeWarp};
    }
    if (!warp.async_reads.empty()) {
      running = &warp, warp.pc = warp.async_reads.front().issue.pc;
      throw Fault{"wgmma in flight", "the warp exits without waiting for it", kWholeWarp};
    }
  }
}

void Block::set_register_limit(Warp& warp, uint32_t limit) {
  warp.at_barrier = true;
  register_requests_.emplace(register_requests_.begin(), &warp, limit);
  std::erase_if(register_requests_, [&](const auto& request) {
    const auto [asker, asked] = request;
    const int64_t more = int64_t{asked} - asker->register_limit;
    if (more > spare_registers_) return false;
    spare_registers_ -= more, asker->register_limit = asked, asker->at_barrier = false;
    return true;
  });
}

void Block::arrive(Warp& warp, uint32_t number, uint32_t expected_threads, LaneMask votes, bool waits) {
  if (number >= kBarriers || expected_threads % kLanes) {
    throw Fault{"invalid barrier", concat("number ", number, " for ", expected_threads, " threads"), kWholeWarp};
  }
  Barrier& barrier = barriers_[number];
  if (barrier.arrived_warps && barrier.expected_threads != expected_threads) {
    throw Fault{"invalid barrier", concat("the warps at number ", number, " disagree on its threads"), kWholeWarp};
  }
  order.arrive(warp.index, barrier.known);
  barrier.expected_threads = expected_threads;
  barrier.arrived_warps += 1;
  barrier.waiting_warps |= uint32_t{waits} << warp.index;
  barrier.tally.threads += std::popcount(warp.live);
  barrier.tally.votes += std::popcount(votes);
  warp.at_barrier = waits;
  release_if_complete(barrier);
}

void Block::release_if_complete(Barrier& barrier) {
  const bool whole_block = barrier.expected_threads == kAllThreads;
  const uint32_t expected_warps = whole_block ? std::popcount(live_warps_) : barrier.expected_threads / kLanes;
  if (!barrier.arrived_warps || barrier.arrived_warps < expected_warps) return;
  for (const Warp& warp : warps) {
    if (whole_block && !warp.live) order.arrive(warp.index, barrier.known);
  }
  for (int index : each(barrier.waiting_warps)) {
    order.acquire(index, barrier.known);
    warps[index].at_barrier = false;
    if (const auto resume = std::exchange(warps[index].on_release, nullptr)) resume(barrier.tally);
  }
  barrier = {};
}

}  // namespace emulator
