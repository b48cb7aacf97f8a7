// Counts, for one launch, what predicts its speed on hardware.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "machine/launch.h"

namespace emulator {

class Profile {
 public:
  Profile(const Kernel& kernel, const Launch& launch);

  // One lane's part in the running instruction.
  void global_access(uint64_t allocation, uint64_t address, uint32_t bytes, bool is_store);
  void shared_access(int lane, uint32_t address, uint32_t bytes);

  void end_instruction(uint32_t pc);
  void end_block(uint64_t block, uint64_t executed) { block_instructions_[block] = executed; }
  std::string json() const;

 private:
  struct GlobalAccess {
    uint64_t address, allocation;
    uint32_t bytes;
    bool is_store;
  };
  struct Traffic {
    uint64_t bytes = 0, sector_bytes = 0;
  };
  struct Counts {
    uint64_t executed = 0, bank_conflicts = 0;
  };

  void count_traffic();
  uint64_t count_bank_conflicts();

  const Kernel& kernel_;
  const Launch& launch_;
  std::vector<GlobalAccess> global_accesses_;
  std::vector<std::pair<int, uint32_t>> shared_words_;  // with the group of lanes that is served together
  std::map<uint64_t, Traffic> loads_, stores_;
  std::vector<Counts> instructions_;
  std::vector<uint64_t> block_instructions_;
};

}  // namespace emulator
