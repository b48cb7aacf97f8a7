// Which lanes of a warp run next.
//
// Lanes that part at a branch wait for each other where its paths meet, as they do on hardware. That is a preference,
// given up when nothing else can run. Only collectives insist on their lanes.
#include "machine/block.h"

namespace emulator {
namespace {

constexpr uint32_t kLoopsPerTurn = 64;
constexpr uint32_t kNowhere = ~0u;

}  // namespace

void Warp::run() {
  while (live && !at_barrier) {
    const LaneMask unblocked = live & ~gathering_ & ~yielded_, held = lanes_awaiting_reconvergence();
    if (unblocked & ~held) {
      run_path(unblocked & ~held);
    } else if (gathering_ && complete_collective()) {
      continue;
    } else if (yielded_ && (!unblocked || block.polls < kLoopsPerTurn)) {
      // Held lanes go on waiting for a loop, unless it polls memory: then it may be waiting for them.
      yielded_ = 0;
      return;
    } else if (unblocked) {
      std::erase_if(divergences_,
                    [&](const Divergence& open) { return lanes_at(open.reconvergence, open.lanes & unblocked); });
    } else {
      const int lane = first_lane(gathering_);
      pc = lane_pc_[lane];
      const LaneMask missing = needed_lanes(block.kernel.code[pc], lane) & ~lanes_at(pc, gathering_);
      throw Fault{"deadlock", concat("the instruction needs lanes ", hex(missing), ", which never reach it"), lane};
    }
  }
}

LaneMask Warp::lanes_awaiting_reconvergence() {
  LaneMask held = 0;
  std::erase_if(divergences_, [&](const Divergence& open) {
    const LaneMask expected = open.lanes & live, arrived = lanes_at(open.reconvergence, expected);
    if (arrived != expected) held |= arrived;
    return arrived == expected;
  });
  return held;
}

void Warp::run_path(LaneMask runnable) {
  pc = lane_pc_[first_lane(runnable)];
  const LaneMask lanes = lanes_at(pc, runnable);
  uint32_t stop = kNowhere;
  for (const Divergence& open : divergences_) {
    if (open.lanes & lanes) stop = open.reconvergence;
  }

  for (const Instruction* code = block.kernel.code.data(); pc != stop;) {
    const Instruction& instruction = code[pc];
    const LaneMask active = instruction.guard ? lanes & true_lanes(*instruction.guard) : lanes;
    if (!active) {
      ++block.executed, ++pc;
    } else if (instruction.flow == Flow::kNext) {
      execute(instruction, active);
      ++pc;
      if (at_barrier) break;
    } else if (instruction.flow == Flow::kBranch) {
      ++block.executed;
      if (active != lanes || instruction.target_index) return diverge(instruction, lanes, active);
      const bool loops = instruction.targets[0] <= pc;
      pc = instruction.targets[0];
      if (loops && ++loops_ % kLoopsPerTurn == 0) {
        yielded_ |= lanes;
        break;
      }
    } else if (instruction.flow == Flow::kExit) {
      ++block.executed;
      live &= ~active;
      return move(lanes, pc + 1);
    } else if (active == kAllLanes) {
      execute(instruction, active);
      ++pc;
      if (at_barrier) break;
    } else {
      gathering_ |= active;
      move(lanes, pc + 1);
      return move(active, pc);
    }
  }
  move(lanes, pc);
}

void Warp::diverge(const Instruction& branch, LaneMask lanes, LaneMask taken) {
  move(lanes, pc + 1);
  for (int lane : each(taken)) {
    const uint32_t choice = branch.target_index ? get<uint32_t>(*branch.target_index, lane) : 0;
    if (choice >= branch.targets.size()) throw Fault{"out of bounds", concat("branch target ", choice), lane};
    lane_pc_[lane] = branch.targets[choice];
  }
  // A loop that sheds lanes turn by turn meets the same branch again and again.
  const bool covered = std::ranges::any_of(divergences_, [&](const Divergence& open) {
    return open.reconvergence == branch.reconvergence && !(lanes & ~open.lanes);
  });
  if (!covered) divergences_.push_back({branch.reconvergence, lanes});
}

inline void Warp::execute(const Instruction& instruction, LaneMask lanes) {
  ++block.executed;
  if (block.kernel.uses_wgmma) register_rules.before_instruction(instruction, stamp(kWholeWarp, Use::kRead));
  instruction.action(*this, lanes);
  if (block.profile && instruction.profiled) block.profile->end_instruction(pc);
}

bool Warp::complete_collective() {
  const std::vector<Instruction>& code = block.kernel.code;
  for (int waiter : each(gathering_)) {
    pc = lane_pc_[waiter];
    const Instruction& instruction = code[pc];
    const LaneMask here = lanes_at(pc, gathering_), needed = needed_lanes(instruction, waiter);
    LaneMask present = 0, ready = 0;
    for (int lane : each(gathering_)) {
      const Instruction& other = code[lane_pc_[lane]];
      const bool matches =
          &other == &instruction || (other.flow == Flow::kMembersAnywhere && other.flow == instruction.flow);
      if (matches && needed_lanes(other, lane) == needed) present |= lane_bit(lane);
    }
    if (needed & ~present) continue;
    for (int lane : each(here)) ready |= needed_lanes(instruction, lane) == needed ? lane_bit(lane) : 0;
    execute(instruction, ready);
    for (int lane : each(present)) ++lane_pc_[lane];
    gathering_ &= ~present;
    return true;
  }
  return false;
}

LaneMask Warp::needed_lanes(const Instruction& instruction, int lane) const {
  if (instruction.flow == Flow::kWholeWarp) return kAllLanes;
  return instruction.flow == Flow::kLiveLanes ? live : live & get<LaneMask>(instruction.members, lane);
}

LaneMask Warp::lanes_at(uint32_t at, LaneMask among) const {
  LaneMask lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= LaneMask{lane_pc_[lane] == at} << lane;
  return lanes & among;
}

void Warp::move(LaneMask lanes, uint32_t to) {
  for (int lane = 0; lane < kLanes; ++lane) lane_pc_[lane] = lanes >> lane & 1 ? to : lane_pc_[lane];
}

}  // namespace emulator
