// A warp's register file.
#include "machine/block.h"

namespace emulator {

constexpr uint32_t kRegisters = 1 << 16;  // of a multiprocessor

Warp::Warp(Block& block, int index)
    : block(block),
      index(index),
      rows(block.kernel.rows),
      local_memory(kLanes * block.kernel.local_bytes, 0xff),
      register_rules(block.kernel.uses_wgmma ? block.kernel.rows : 0) {
  for (Row& row : rows) row.fill(kPoison);
  for (const auto& [bits, reg] : block.kernel.constants) {
    row(reg).fill(bits);
    row(reg.word(1)).fill(bits >> 32);
  }
}

void Warp::begin_block() {
  const Launch& launch = block.launch;
  live = 0;
  for (uint32_t lane = 0; lane < kLanes; ++lane) {
    const uint32_t thread = index * kLanes + lane, own = lane_bit(lane), below = own - 1;
    if (thread < volume(launch.block)) live |= own;
    uint32_t row = 0;  // in the order of kSpecialRegisters
    for (const Dim3& triple : {coordinates(thread, launch.block), launch.block, block.position, launch.grid}) {
      for (uint32_t value : triple) rows[row++][lane] = value;
    }
    for (uint32_t value :
         {lane, thread / kLanes, own, below, below | own, ~(below | own), ~below, launch.shared_bytes}) {
      rows[row++][lane] = value;
    }
    copy_queues[lane].copies.clear();
  }
  async_reads.clear();
  register_rules.begin_block();
  // A kernel that trades registers starts with as many as its bounds allow.
  register_limit = std::min(kRegisters / block.kernel.max_threads / 8 * 8, 256u);
  group_steps = 0;
  lane_pc_.fill(0);
  divergences_.clear();
  before_dependency = launch.overlaps_previous ? live : 0;
}

PerLane<uint64_t> Warp::get_bits(Register reg) const {
  PerLane<uint64_t> values;
  if (reg.words == 1) {
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = get<uint32_t>(reg, lane);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = get<uint64_t>(reg, lane);
  }
  return values;
}

void Warp::set_bits(Register reg, const PerLane<uint64_t>& values, LaneMask lanes) {
  for (int word = 0; word < std::min<int>(reg.words, 2); ++word) {
    Row part;
    for (int lane = 0; lane < kLanes; ++lane) part[lane] = values[lane] >> 32 * word;
    set(reg.word(word), part, lanes);
  }
}

void Warp::set(Register reg, const Row& values, LaneMask lanes) {
  Row& target = row(reg);
  if (lanes == kAllLanes) {
    target = values;
  } else {
    for (int lane : each(lanes)) target[lane] = values[lane];
  }
}

LaneMask Warp::true_lanes(Register predicate) const {
  LaneMask lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= (rows[predicate.row][lane] & 1) << lane;
  return predicate.negated ? ~lanes : lanes;
}

}  // namespace emulator
