#include "machine/access.h"

namespace emulator {
namespace {

struct Request {
  Warp& warp;
  int lane;
  const Access& access;
  uint64_t address;

  bool reads() const { return !is_write(access.use) || access.also_reads; }

  [[noreturn, gnu::cold]] void fault(Status status, const char* check, const std::string& detail) const {
    const char* verb = is_write(access.use) ? "write" : "read";
    throw Fault{check, concat(verb, " of ", access.bytes, " bytes at ", hex(address), detail), lane, status};
  }

  [[noreturn]] void fault_unwritten() const {
    fault(LAUNCH_FAILED, "uninitialised shared memory", ", which no thread has written yet");
  }

  uint8_t* within(uint8_t* memory, uint64_t size, const char* name) const {
    if (address + access.bytes > size) {
      fault(ILLEGAL_ADDRESS, "out of bounds", concat(" in ", size, " bytes of ", name, " memory"));
    }
    return memory + address;
  }

  bool check_races(RaceDetector& races) const {
    return races.access(warp.stamp(access.by_whole_warp ? kWholeWarp : lane, access.use), address, access.bytes);
  }
};

const Allocation& find_allocation(const Request& request) {
  const Allocation* found = global_memory().nearest(request.address);
  if (!found) request.fault(ILLEGAL_ADDRESS, "out of bounds", ", below every allocation");
  const auto fault = [&](const char* check) {
    request.fault(ILLEGAL_ADDRESS, check,
                  concat(", offset ", request.address - found->base, " from the allocation of ", found->bytes,
                         " bytes at ", hex(found->base)));
  };
  if (!found->holds(request.address, request.access.bytes)) fault("out of bounds");
  if (!found->live) fault("use after free");
  if (found->device != Allocation::kHost && found->device != request.warp.block.launch.device) {
    fault("memory of another device");
  }
  return *found;
}

uint8_t* touch_global(const Request& request) {
  const auto& [warp, lane, access, address] = request;
  Block& block = warp.block;
  if (!block.recent_allocation || !block.recent_allocation->holds(address, access.bytes)) {
    block.recent_allocation = &find_allocation(request);
  }
  const Allocation& allocation = *block.recent_allocation;
  if (access.space == Space::kConst) return host_pointer(address);

  if (warp.before_dependency & lane_bit(lane)) {
    request.fault(LAUNCH_FAILED, "access before griddepcontrol.wait", ", while the previous launch may still run");
  }
  request.check_races(block.global_races);
  if (request.reads() && !allocation.is_initialised(address, access.bytes)) {
    request.fault(LAUNCH_FAILED, "uninitialised global memory",
                  concat(", offset ", address - allocation.base, " in an allocation of ", allocation.bytes, " bytes"));
  }
  if (is_write(access.use)) allocation.initialise(address, access.bytes);
  if (block.profile) block.profile->global_access(allocation.base, address, access.bytes, is_write(access.use));
  return host_pointer(address);
}

uint8_t* touch_shared(const Request& request) {
  Block& block = request.warp.block;
  uint8_t* data = request.within(block.shared_memory.data(), block.shared_memory.size(), "shared");
  if (!request.check_races(block.shared_races) && request.reads()) request.fault_unwritten();
  if (block.profile) block.profile->shared_access(request.lane, request.address, request.access.bytes);
  return data;
}

}  // namespace

uint8_t* touch(Warp& warp, int lane, const Access& access, uint64_t address) {
  const Space space = access.space == Space::kGeneric ? space_of(address) : access.space;
  const Request request{warp, lane, access, window_of(space) ? static_cast<uint32_t>(address) : address};
  if (address & (access.alignment - 1)) {
    request.fault(MISALIGNED_ADDRESS, "misaligned address", concat(", not a multiple of ", access.alignment));
  }
  const Kernel& kernel = warp.block.kernel;
  switch (space) {
    case Space::kShared:
      return touch_shared(request);
    case Space::kLocal:
      return request.within(warp.local_memory.data() + lane * kernel.local_bytes, kernel.local_bytes, "local");
    case Space::kParam:
      if (is_write(access.use)) request.fault(ILLEGAL_ADDRESS, "write to a parameter", "");
      return request.within(const_cast<uint8_t*>(warp.block.launch.parameters.data()), kernel.parameter_bytes,
                            "parameter");
    default:
      return touch_global(request);
  }
}

const uint8_t* begin_async_read(Warp& warp, uint32_t address) {
  static constexpr Access kAccess{Space::kShared, Use::kRead, kShadowLine};
  const Request request{warp, kWholeWarp, kAccess, address};
  const uint8_t* data = request.within(warp.block.shared_memory.data(), warp.block.shared_memory.size(), "shared");
  const Stamp issue = warp.stamp(kWholeWarp, Use::kRead);
  if (!warp.block.shared_races.begin_async_read(issue, address)) request.fault_unwritten();
  warp.async_reads.push_back({issue, address, warp.register_rules.open_group()});
  return data;
}

void end_async_reads(Warp& warp) {
  auto& reads = warp.async_reads;
  for (; !reads.empty() && warp.register_rules.is_complete(reads.front().group); reads.pop_front()) {
    warp.block.shared_races.end_async_read(reads.front().issue, reads.front().address);
  }
  warp.block.order.sync_warp(warp.index);
}

}  // namespace emulator
