// Branches, exits and the dependency between launches. The warp's scheduler carries out the first two.
#include "isa/instruction_set.h"
#include "machine/warp.h"

namespace emulator {
namespace {

Action branch(Decoder& decoder) {
  decoder.take("uni");
  decoder.instruction.flow = Flow::kBranch;
  decoder.instruction.targets = decoder.branch_targets();
  return nullptr;
}

Action indexed_branch(Decoder& decoder) {
  decoder.require({"idx"});
  decoder.instruction.target_index = decoder.source(kB32);
  return branch(decoder);
}

Action leave(Decoder& decoder) {
  decoder.take("uni");
  decoder.instruction.flow = Flow::kExit;
  return nullptr;
}

Action trap(Decoder&) {
  return [](Warp&, LaneMask lanes) { throw Fault{"trap", "the kernel gave up", first_lane(lanes)}; };
}

Action sleep(Decoder& decoder) {
  decoder.source(decoder.type());
  return [](Warp&, LaneMask) {};
}

Action grid_dependency(Decoder& decoder) {
  // A dependent's wait lasts until this whole launch is over, so an early launch_dependents cannot be wrong.
  const bool waits = decoder.choose({"launch_dependents", "wait"});
  return [=](Warp& warp, LaneMask lanes) { warp.before_dependency &= waits ? ~lanes : kAllLanes; };
}

}  // namespace

InstructionSet control_instructions() {
  return {{"bra", branch},
          {"brx", indexed_branch},
          {"ret", leave},
          {"exit", leave},
          {"trap", trap},
          {"nanosleep", sleep},
          {"griddepcontrol", grid_dependency}};
}

}  // namespace emulator
