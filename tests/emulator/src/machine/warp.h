// A warp: its registers, and where each of its lanes is.
#pragma once

#include <deque>
#include <functional>
#include <type_traits>
#include <vector>

#include "checks/register_rules.h"
#include "checks/stamp.h"
#include "ptx/kernel.h"

namespace emulator {

struct Block;

// What a register holds before it is written: a NaN as f32, f16 or bf16, and far out of range as an index.
constexpr uint32_t kPoison = 0x7fff7fff;

struct alignas(64) Row : PerLane<uint32_t> {};

// A barrier's count of the threads that arrived, and of those whose predicate was true.
struct Tally {
  uint32_t threads = 0, votes = 0;
};

// One thread's cp.async operations that it has not yet waited for.
struct CopyQueue {
  struct Copy {
    uint32_t address, bytes, group;
  };
  std::deque<Copy> copies;
  uint32_t committed_groups = 0;
};

// A line of shared memory that a wgmma may still be reading.
struct AsyncRead {
  Stamp issue;
  uint32_t address, group;
};

struct Warp {
  Warp(Block& block, int index);

  void begin_block();
  // Runs until the warp exits, waits at a barrier, or has looped for long enough to give others a turn.
  void run();

  Row& row(Register reg) { return rows[reg.row]; }

  template <class T>
  T get(Register reg, int lane) const {
    const uint32_t low = rows[reg.row][lane];
    if constexpr (std::is_same_v<T, bool>) {
      return (low & 1) ^ reg.negated;
    } else if constexpr (sizeof(T) == 8) {
      return std::bit_cast<T>(uint64_t{rows[reg.row + 1][lane]} << 32 | low);
    } else if constexpr (sizeof(T) == 4) {
      return std::bit_cast<T>(low);
    } else {
      return static_cast<T>(low);
    }
  }

  // For operands whose register may be of either width.
  PerLane<uint64_t> get_bits(Register reg) const;
  void set_bits(Register reg, const PerLane<uint64_t>& values, LaneMask lanes);
  void set(Register reg, const Row& values, LaneMask lanes);
  LaneMask true_lanes(Register predicate) const;

  Stamp stamp(int lane, Use use) const;

  Block& block;
  const int index;
  std::vector<Row> rows;
  std::vector<uint8_t> local_memory;
  PerLane<CopyQueue> copy_queues;
  std::deque<AsyncRead> async_reads;
  RegisterRules register_rules;
  uint32_t register_limit = 0;
  uint64_t group_steps = 0;  // the instructions that it has run as part of its warpgroup

  uint32_t pc = 0;  // of the instruction being run
  LaneMask live = 0;
  LaneMask before_dependency = 0;  // lanes that may still overlap the previous launch
  bool at_barrier = false;
  std::function<void(Tally)> on_release;

 private:
  // Lanes that parted at a branch, and wait for each other at its reconvergence point.
  struct Divergence {
    uint32_t reconvergence;
    LaneMask lanes;
  };

  void run_path(LaneMask runnable);
  void diverge(const Instruction& branch, LaneMask lanes, LaneMask taken);
  void execute(const Instruction& instruction, LaneMask lanes);
  bool complete_collective();
  LaneMask needed_lanes(const Instruction& instruction, int lane) const;
  LaneMask lanes_at(uint32_t at, LaneMask among) const;
  LaneMask lanes_awaiting_reconvergence();
  void move(LaneMask lanes, uint32_t to);

  PerLane<uint32_t> lane_pc_;
  std::vector<Divergence> divergences_;  // innermost last
  LaneMask gathering_ = 0;               // at a collective, waiting for other lanes
  LaneMask yielded_ = 0;
  uint32_t loops_ = 0;
};

}  // namespace emulator
