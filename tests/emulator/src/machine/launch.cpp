#include <cfenv>
#include <numeric>
#include <random>

#include "machine/block.h"

namespace emulator {
namespace {

// The caller's thread may flush subnormals or round another way: some libraries set that when they load.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

std::string describe(const Kernel& kernel, const Launch& launch, uint64_t block, Actor actor, uint32_t pc) {
  const Statement& statement = kernel.statements[pc];
  const std::string who =
      actor.lane == kWholeWarp
          ? concat("warp ", actor.warp)
          : concat("thread (", listed(coordinates(actor.warp * kLanes + actor.lane, launch.block)), ")");
  return concat("block (", listed(coordinates(block, launch.grid)), "), ", who, ": `", statement.text, "` at ",
                statement.source.file, ":", statement.source.line, " (PTX line ", statement.ptx_line, ")");
}

}  // namespace

Controls& controls() {
  static Controls instance;
  return instance;
}

void run(const Kernel& kernel, const Launch& launch) {
  const DefaultFloatEnvironment environment;
  std::optional<Profile> profile;
  if (controls().open_profiles) profile.emplace(kernel, launch);
  Block block(kernel, launch, profile ? &*profile : nullptr);

  std::mt19937_64 random(controls().shuffle_seed.value_or(0));
  const auto order_of = [&](uint64_t count) {
    std::vector<uint32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    if (controls().shuffle_seed) std::shuffle(order.begin(), order.end(), random);
    return order;
  };

  const std::vector<uint32_t> blocks = order_of(volume(launch.grid));
  for (uint32_t index : blocks) {
    try {
      block.run(coordinates(index, launch.grid), order_of(block.warps.size()));
    } catch (const Fault& fault) {
      const Warp& warp = *block.running;
      std::string message = concat(fault.check, " in kernel ", kernel.name, ": ", fault.detail, "\n  by ",
                                   describe(kernel, launch, index, {warp.index, fault.lane}, warp.pc));
      if (const Stamp& other = fault.other_party) {
        message +=
            "\n  after " + describe(kernel, launch, blocks[block.order.block_of(other)], other.actor(), other.pc);
      }
      fail(fault.status, message);
    }
    if (profile) profile->end_block(index, block.executed);
  }
  if (profile) controls().profiles.push_back(profile->json());
}

}  // namespace emulator
