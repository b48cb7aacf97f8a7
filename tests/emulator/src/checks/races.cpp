#include "checks/races.h"

namespace emulator {

inline bool RaceDetector::conflict(const Stamp& earlier, const Stamp& stamp) const {
  if (!earlier) return false;
  if (earlier.use == Use::kPendingCopy) return true;
  if (earlier.use == Use::kReadOnly || stamp.use == Use::kReadOnly) return is_write(earlier.use) || is_write(stamp.use);
  if (is_strong(earlier.use) && is_strong(stamp.use)) return false;
  if (block_.in_this_block(earlier)) return !block_.precedes(earlier, stamp.actor());
  return !grid_.precedes(earlier, stamp.actor());
}

inline void RaceDetector::keep_other_warp(Cell& cell, const Stamp& stamp) const {
  const Stamp& other = cell.reads[kOtherWarp];
  if (!block_.in_this_block(other) || other.warp == stamp.warp) return;
  const auto same_warp =
      std::ranges::find_if(cell.further_warps, [&](const Stamp& kept) { return kept.warp == other.warp; });
  (same_warp == cell.further_warps.end() ? cell.further_warps.emplace_back() : *same_warp) = other;
}

inline void RaceDetector::read(Cell& cell, const Stamp& stamp, uint64_t address) const {
  if (conflict(cell.write, stamp)) report(cell.write, stamp, address);
  if (stamp.use == Use::kReadOnly) {
    // No write may come before or after, so the write's place is free, and later reads cannot displace this one.
    cell.write = stamp;
    return;
  }
  const Stamp& latest = cell.reads[kLatest];
  const Reader place = !block_.in_this_block(latest) ? kOtherBlock
                       : latest.warp != stamp.warp   ? kOtherWarp
                       : latest.lane != stamp.lane   ? kOtherLane
                                                     : kLatest;
  if (place == kOtherWarp) keep_other_warp(cell, stamp);
  cell.reads[place] = latest;
  cell.reads[kLatest] = stamp;
}

inline void RaceDetector::write(Cell& cell, const Stamp& stamp, uint64_t address) const {
  if (conflict(cell.write, stamp)) report(cell.write, stamp, address);
  for (const auto reads : {std::span<Stamp>(cell.reads), std::span<Stamp>(cell.further_warps)}) {
    for (const Stamp& read : reads) {
      if (conflict(read, stamp)) report(read, stamp, address);
    }
  }
  cell.write = stamp;
  cell.reads = {};
  cell.further_warps.clear();
}

bool RaceDetector::access(const Stamp& stamp, uint64_t address, uint32_t bytes) {
  bool written = true;
  for (uint32_t done = 0; done < bytes; done += kShadowLine) {
    for (Cell& cell : shadow_.cells(address + done, std::min(bytes - done, kShadowLine))) {
      written &= is_write(cell.write.use);
      is_write(stamp.use) ? write(cell, stamp, address) : read(cell, stamp, address);
    }
  }
  return written;
}

void RaceDetector::land_copy(uint64_t address, uint32_t bytes, Use use) {
  for (Cell& cell : shadow_.cells(address, bytes)) {
    cell.write.use = use;
    cell.write.time = block_.now();
  }
}

bool RaceDetector::begin_async_read(const Stamp& issue, uint64_t address) {
  for (const Cell& cell : shadow_.cells(address, kShadowLine)) {
    if (!cell.write) return false;
    if (conflict(cell.write, issue)) report(cell.write, issue, address);
    // PTX asks for the fence after any cp.async, but Triton has none after those that their threads wait for.
    const bool needs_fence = cell.write.use != Use::kAwaitedCopy && cell.write.use != Use::kBulkCopy;
    if (needs_fence && !block_.is_fenced(cell.write, issue.warp)) {
      throw Fault{"missing proxy fence",
                  concat("wgmma reads ", hex(address), " with no fence.proxy.async since the write"), kWholeWarp,
                  LAUNCH_FAILED, cell.write};
    }
  }
  return true;
}

void RaceDetector::end_async_read(const Stamp& issue, uint64_t address) {
  Stamp stamp = issue;
  stamp.time = block_.now();
  for (Cell& cell : shadow_.cells(address, kShadowLine)) {
    if (cell.write.time >= issue.time) {
      throw Fault{"wgmma in flight", concat("its operand at ", hex(address), " was overwritten before this wait"),
                  kWholeWarp, LAUNCH_FAILED, cell.write};
    }
    read(cell, stamp, address);
  }
}

void RaceDetector::report(const Stamp& earlier, const Stamp& stamp, uint64_t address) const {
  const auto verb = [](const Stamp& access) { return is_write(access.use) ? "write" : "read"; };
  const std::string hazard = concat(verb(stamp), " after ", verb(earlier), " at ", hex(address));
  const auto fault = [&](const char* check, const char* reason) {
    return Fault{check, hazard + reason, stamp.actor().lane, LAUNCH_FAILED, earlier};
  };
  if (earlier.use == Use::kPendingCopy) throw fault("cp.async in flight", ", before the copy's thread waited for it");
  if (is_tracked(earlier.use)) throw fault("copy in flight", ", with no wait for the mbarrier that tracks the copy");
  if (earlier.use == Use::kReadOnly || stamp.use == Use::kReadOnly) {
    throw fault("non-coherent load", ": ld.global.nc is for memory that the launch never writes");
  }
  if (!block_.in_this_block(earlier)) throw fault(check_, ", with no release and acquire between the blocks");
  throw fault(check_, earlier.warp == stamp.warp ? ", with no warp or block barrier between"
                                                 : ", with no block barrier between");
}

}  // namespace emulator
