// cp.async. The bytes move at once, but the destination stays marked as in flight until the issuing thread waits, or
// another waits for the mbarrier that tracks it. Any use before then is a fault, so no kernel that passes can tell
// this from a copy that lands at the wait.
#include <cstring>

#include "isa/addressing.h"
#include "isa/mbarrier.h"

namespace emulator {
namespace {

Action issue_copy(Decoder& decoder) {
  const bool bypasses_l1 = decoder.choose({"ca", "cg"});
  decoder.choose({"shared", "shared::cta"});
  decoder.require({"global"});
  const bool has_policy = take_cache_hints(decoder);
  const Address target = decoder.address(), source = decoder.address();
  const uint32_t bytes = decoder.literal();
  if (bytes != 16 && (bypasses_l1 || (bytes != 4 && bytes != 8))) decoder.reject("unknown copy size");
  const Register source_bytes = decoder.peek_operand(has_policy) ? decoder.source(kB32) : decoder.constant(bytes);
  if (has_policy) decoder.source(kB64);

  return [=](Warp& warp, LaneMask lanes) {
    const PerLane<uint64_t> targets = addresses_of(warp, target), sources = addresses_of(warp, source);
    for (int lane : each(lanes)) {
      uint32_t copied = warp.get<uint32_t>(source_bytes, lane);
      if (source_bytes.is_predicate) copied = warp.get<bool>(source_bytes, lane) ? 0 : bytes;  // "ignore the source"
      if (copied > bytes)
        throw Fault{"invalid cp.async", concat("source size ", copied, " in a copy of ", bytes), lane};
      // PTX makes no exception for a source that is not read.
      if (sources[lane] % bytes) {
        throw Fault{"misaligned address", concat("the source ", hex(sources[lane]), " is not a multiple of ", bytes),
                    lane, MISALIGNED_ADDRESS};
      }
      uint8_t* data = touch(warp, lane, {Space::kShared, Use::kPendingCopy, bytes}, targets[lane]);
      if (copied)
        std::memcpy(data, touch(warp, lane, {Space::kGlobal, Use::kRead, copied, bytes}, sources[lane]), copied);
      if (copied < bytes) std::memset(data + copied, 0, bytes - copied);
      CopyQueue& queue = warp.copy_queues[lane];
      queue.copies.push_back({static_cast<uint32_t>(targets[lane]), bytes, queue.committed_groups});
    }
  };
}

void commit(Warp& warp, LaneMask lanes) {
  for (int lane : each(lanes)) ++warp.copy_queues[lane].committed_groups;
}

void wait(Warp& warp, LaneMask lanes, uint32_t groups_left) {
  for (int lane : each(lanes)) {
    auto& [copies, committed_groups] = warp.copy_queues[lane];
    for (; !copies.empty() && copies.front().group + groups_left < committed_groups; copies.pop_front()) {
      warp.block.shared_races.land_copy(copies.front().address, copies.front().bytes, Use::kAwaitedCopy);
    }
  }
}

Action track_copies(Decoder& decoder) {
  decoder.require({"arrive", "b64"});
  decoder.choose({"shared", "shared::cta"});
  const bool counts = decoder.take("noinc");
  return [=, address = decoder.address()](Warp& warp, LaneMask lanes) {
    const PerLane<uint64_t> addresses = addresses_of(warp, address);
    for (int lane : each(lanes)) {
      auto& copies = warp.copy_queues[lane].copies;
      for (const auto& copy : copies) warp.block.shared_races.land_copy(copy.address, copy.bytes, Use::kTrackedCopy);
      copies.clear();
      Mbarrier& barrier = mbarrier_at(warp, lane, addresses[lane]);
      warp.block.order.release_copies(warp.index, barrier.arriving);
      count_down(warp, lane, barrier, counts, 0);
    }
  };
}

Action bulk_copy(Decoder& decoder) {
  constexpr uint32_t kPiece = 16;
  decoder.choose({"shared::cluster", "shared::cta"});
  decoder.require({"global", "mbarrier::complete_tx::bytes"});
  decoder.require_architecture(90);
  const Address target = decoder.address(), source = decoder.address();
  const Register size = decoder.source(kB32);
  return [=, address = decoder.address()](Warp& warp, LaneMask lanes) {
    const auto targets = addresses_of(warp, target), sources = addresses_of(warp, source),
               addresses = addresses_of(warp, address);
    for (int lane : each(lanes)) {
      const uint32_t bytes = warp.row(size)[lane];
      if (bytes % kPiece) throw Fault{"invalid cp.async", concat("a bulk copy of ", bytes, " bytes"), lane};
      for (uint32_t at = 0; at < bytes; at += kPiece) {
        std::memcpy(touch(warp, lane, {Space::kShared, Use::kBulkCopy, kPiece}, targets[lane] + at),
                    touch(warp, lane, {Space::kGlobal, Use::kRead, kPiece}, sources[lane] + at), kPiece);
      }
      Mbarrier& barrier = mbarrier_at(warp, lane, addresses[lane]);
      warp.block.order.release_copies(warp.index, barrier.arriving);
      count_down(warp, lane, barrier, 0, bytes);
    }
  };
}

Action async_copy(Decoder& decoder) {
  decoder.require({"async"});
  if (decoder.take("bulk")) return bulk_copy(decoder);
  if (decoder.take("mbarrier")) return track_copies(decoder);
  if (decoder.take("commit_group")) return commit;
  if (decoder.take("wait_all")) return [](Warp& warp, LaneMask lanes) { commit(warp, lanes), wait(warp, lanes, 0); };
  if (!decoder.take("wait_group")) return issue_copy(decoder);
  return [groups_left = decoder.literal()](Warp& warp, LaneMask lanes) { wait(warp, lanes, groups_left); };
}

}  // namespace

InstructionSet async_copy_instructions() { return {{"cp", async_copy}}; }

}  // namespace emulator
