// A warp's wgmma operations use its registers while it runs on. These are PTX's rules for everything else that does.
#pragma once

#include <algorithm>
#include <vector>

#include "checks/stamp.h"
#include "ptx/kernel.h"

namespace emulator {

class RegisterRules {
 public:
  static constexpr uint32_t kMultiplicand = ~0u;

  explicit RegisterRules(size_t rows) : rows_(rows) {}

  void begin_block() {
    std::ranges::fill(rows_, State{});
    fences_ = committed_ = completed_ = 0;
  }

  void fence() { ++fences_; }
  void commit() { ++committed_; }
  void wait(uint32_t groups_left) { completed_ = std::max(completed_, committed_ - std::min(committed_, groups_left)); }
  uint32_t open_group() const { return committed_ + 1; }
  bool is_complete(uint32_t group) const { return group <= completed_; }

  void before_instruction(const Instruction& instruction, const Stamp& stamp) {
    // PTX has a name for every value, and ptxas gives both sides of a move one register.
    if (instruction.renames) {
      State state = instruction.reads.empty() ? State{} : rows_[instruction.reads[0]];
      if (state.role == kOrdinary) state.used = state.written;
      rows_[instruction.writes[0]] = state;
      return;
    }
    for (uint32_t row : instruction.reads) use(rows_[row], kOrdinary, stamp);
    for (uint32_t row : instruction.writes) use(rows_[row], kOrdinary, stamp), rows_[row].written = fences_;
  }

  // An accumulator's role is its number of columns. Products may share a register if it has one role in all.
  void before_product(Register reg, uint32_t role, const Stamp& stamp) {
    State& state = rows_[reg.row];
    if (state.role != role && state.used == fences_ && is_complete(state.group)) {
      throw Fault{"missing wgmma.fence", "there is none since its registers were last used", kWholeWarp, LAUNCH_FAILED,
                  state.user};
    }
    use(state, role, stamp);
    state.group = open_group();
  }

 private:
  static constexpr uint32_t kOrdinary = 0;

  struct State {
    uint32_t role = kOrdinary, group = 0;
    uint32_t used = 0, written = 0;  // after how many fences
    Stamp user{};
  };

  void use(State& state, uint32_t role, const Stamp& stamp) const {
    if (state.role != role && !is_complete(state.group)) {
      const char* held = state.role == kMultiplicand ? "a register of its A" : "its accumulator";
      throw Fault{"wgmma in flight", concat(held, " is used before the wait"), kWholeWarp, LAUNCH_FAILED, state.user};
    }
    state.role = role, state.used = fences_, state.user = stamp;
  }

  std::vector<State> rows_;
  uint32_t fences_ = 0, committed_ = 0, completed_ = 0;
};

}  // namespace emulator
