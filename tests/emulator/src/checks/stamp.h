// Who touched memory, when and how; and what a check throws.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "error.h"
#include "lanes.h"

namespace emulator {

// Advances at every synchronisation and at the start of every block. Blocks run one after another, so a time also
// names a block.
using Time = uint32_t;

// The lane of an access that a warp makes as one, such as ldmatrix: no single thread's program order covers it.
constexpr int kWholeWarp = kLanes;

struct Actor {
  int warp, lane;
  bool operator==(const Actor&) const = default;
};

enum class Use : uint32_t {
  kNone,
  kRead,
  kWrite,
  kStrongRead,   // volatile, relaxed or acquire
  kStrongWrite,  // the same for stores, and every atomic
  kReadOnly,     // ld.global.nc
  kPendingCopy,  // the destination of a cp.async that has not been waited for
  kAwaitedCopy,  // the same, once its thread has waited
  kTrackedCopy,  // the same, once it is left to an mbarrier
  kBulkCopy,     // the destination of a cp.async.bulk, which is always left to one
};

constexpr bool is_write(Use use) { return use == Use::kWrite || use == Use::kStrongWrite || use >= Use::kPendingCopy; }
constexpr bool is_tracked(Use use) { return use >= Use::kTrackedCopy; }
constexpr bool is_strong(Use use) { return use == Use::kStrongRead || use == Use::kStrongWrite; }

constexpr uint32_t kMaxInstructions = 1 << 17;

struct Stamp {
  Time time;
  uint32_t pc : 17, warp : 5, lane : 6;
  Use use : 4;

  Actor actor() const { return {static_cast<int>(warp), static_cast<int>(lane)}; }
  explicit operator bool() const { return use != Use::kNone; }
};

struct Fault {
  std::string check, detail;
  int lane;
  Status status = LAUNCH_FAILED;
  Stamp other_party{};
};

}  // namespace emulator
