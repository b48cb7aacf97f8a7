// A kernel, decoded and ready to run.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lanes.h"
#include "ptx/syntax.h"

namespace emulator {

struct Warp;

// A warp's register file is rows of one 32-bit word a lane. A wider register takes consecutive rows, low word first.
// Literals, addresses of variables and special registers have rows too, so every operand is read the same way.
struct Register {
  uint32_t row = 0;
  uint8_t words = 1;
  bool is_predicate = false, negated = false;

  Register word(int index) const { return {row + index}; }
};

// The first rows of every register file.
inline constexpr std::string_view kSpecialRegisters[] = {
    "%tid.x",       "%tid.y",       "%tid.z",       "%ntid.x",      "%ntid.y",      "%ntid.z",           "%ctaid.x",
    "%ctaid.y",     "%ctaid.z",     "%nctaid.x",    "%nctaid.y",    "%nctaid.z",    "%laneid",           "%warpid",
    "%lanemask_eq", "%lanemask_lt", "%lanemask_le", "%lanemask_gt", "%lanemask_ge", "%dynamic_smem_size"};

using Action = std::function<void(Warp&, LaneMask)>;

enum class Flow {
  kNext,
  kBranch,
  kExit,
  // The rest gather lanes before they act.
  kMembers,          // those that `members` names and that have not exited
  kMembersAnywhere,  // the same, but they may be at different instructions of this kind
  kLiveLanes,
  kWholeWarp,
};

struct Instruction {
  Action action;
  Flow flow = Flow::kNext;
  std::optional<Register> guard;
  Register members;
  std::vector<uint32_t> targets;  // of a branch
  std::optional<Register> target_index;
  uint32_t reconvergence = 0;  // the first instruction that all ways out of a branch lead to
  bool profiled = false;
  std::vector<uint32_t> reads, writes;  // the rows of the registers that it names
  bool renames = false;                 // a move of one word
};

struct Kernel {
  struct Parameter {
    uint64_t offset, bytes;
  };

  std::string name;
  std::vector<Instruction> code;
  std::vector<Statement> statements;  // what each instruction was decoded from
  std::vector<Parameter> parameters;
  std::map<uint64_t, Register> constants;
  uint32_t rows = 0;
  uint64_t parameter_bytes = 0, local_bytes = 0, static_shared_bytes = 0, dynamic_shared_offset = 0;
  uint32_t max_threads = 0;
  Dim3 required_block{};
  bool uses_wgmma = false;
};

// `addresses` holds the module's global and constant variables.
Kernel assemble(Entry entry, const Syntax& module, const std::map<std::string, uint64_t>& addresses);

void find_reconvergence(std::vector<Instruction>& code);

}  // namespace emulator
