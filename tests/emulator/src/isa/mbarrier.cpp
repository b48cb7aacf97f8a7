// mbarriers. Their state is kept beside shared memory, where the race checker still sees every use of their bytes.
#include "isa/mbarrier.h"

#include <utility>

#include "isa/addressing.h"

namespace emulator {
namespace {

constexpr uint32_t kMbarrierBytes = 8, kMostArrivals = (1 << 20) - 1;

Action initialise(Decoder& decoder) {
  const Address address = decoder.address();
  return [=, count = decoder.source(kB32)](Warp& warp, LaneMask lanes) {
    const PerLane<uint64_t> addresses = addresses_of(warp, address);
    for (int lane : each(lanes)) {
      const uint32_t arrivals = warp.row(count)[lane];
      if (!arrivals || arrivals > kMostArrivals) throw Fault{"invalid mbarrier", concat("a count of ", arrivals), lane};
      touch(warp, lane, {Space::kShared, Use::kWrite, kMbarrierBytes}, addresses[lane]);
      warp.block.mbarriers.insert_or_assign(addresses[lane], Mbarrier{arrivals});
    }
  };
}

Action invalidate(Decoder& decoder) {
  return [address = decoder.address()](Warp& warp, LaneMask lanes) {
    const PerLane<uint64_t> addresses = addresses_of(warp, address);
    for (int lane : each(lanes)) warp.block.mbarriers.erase(addresses[lane]);
  };
}

Action arrive(Decoder& decoder) {
  decoder.take("release");
  const bool expects = decoder.take("expect_tx");
  const Register state = decoder.target(kB64);
  const Address address = decoder.address();
  const Register operand = decoder.peek_operand() ? decoder.source(kB32) : decoder.constant(1);
  return [=](Warp& warp, LaneMask lanes) {
    const PerLane<uint64_t> addresses = addresses_of(warp, address);
    PerLane<uint64_t> phases{};
    for (int lane : each(lanes)) {
      Mbarrier& barrier = mbarrier_at(warp, lane, addresses[lane]);
      const int64_t amount = warp.row(operand)[lane];
      phases[lane] = barrier.phase;
      warp.block.order.release(warp.index, barrier.arriving);
      count_down(warp, lane, barrier, expects ? 1 : amount, expects ? -amount : 0);
    }
    warp.set_bits(state, phases, lanes);
  };
}

Action wait(Decoder& decoder, bool may_sleep) {
  decoder.take("acquire");
  const bool by_parity = decoder.take("parity");
  const Register target = decoder.target(kPred);
  const Address address = decoder.address();
  const Register phase = decoder.source(by_parity ? kB32 : kB64);
  if (may_sleep && decoder.peek_operand()) decoder.source(kB32);  // a time limit
  return [=](Warp& warp, LaneMask lanes) {
    const PerLane<uint64_t> addresses = addresses_of(warp, address);
    Row over{};
    Mbarrier* previous = nullptr;
    for (int lane : each(lanes)) {
      const bool same = previous && addresses[lane] == addresses[first_lane(lanes)];
      Mbarrier& barrier = same ? *previous : mbarrier_at(warp, lane, addresses[lane]);
      if (!previous) previous = &barrier;
      over[lane] = (barrier.phase ^ warp.row(phase)[lane]) & 1;
      if (over[lane]) warp.block.order.acquire(warp.index, barrier.completed);
    }
    warp.set(target, over, lanes);
    const LaneMask waiting = lanes & ~warp.true_lanes(target);
    if (may_sleep && waiting == warp.live) {
      previous->sleeping_warps |= 1u << warp.index;
      warp.at_barrier = true;
    } else if (waiting) {
      warp.block.poll(first_lane(waiting));
    }
  };
}

Action mbarrier(Decoder& decoder) {
  enum { kInitialise, kInvalidate, kArrive, kTest, kTry };
  const int kind = decoder.choose({"init", "inval", "arrive", "test_wait", "try_wait"});
  decoder.choose({"shared", "shared::cta"});
  decoder.require({"b64"});
  decoder.take("cta");
  if (kind == kTry) decoder.require_architecture(90);
  return kind == kInitialise   ? initialise(decoder)
         : kind == kInvalidate ? invalidate(decoder)
         : kind == kArrive     ? arrive(decoder)
                               : wait(decoder, kind == kTry);
}

}  // namespace

Mbarrier& mbarrier_at(Warp& warp, int lane, uint64_t address) {
  touch(warp, lane, {Space::kShared, Use::kRead, kMbarrierBytes}, address);
  const auto found = warp.block.mbarriers.find(address);
  if (found == warp.block.mbarriers.end()) {
    throw Fault{"invalid mbarrier", concat("none is initialised at ", hex(address)), lane};
  }
  return found->second;
}

void count_down(Warp& warp, int lane, Mbarrier& barrier, int64_t arrivals, int64_t bytes) {
  barrier.pending -= arrivals, barrier.pending_bytes -= bytes;
  if (barrier.pending < 0) throw Fault{"invalid mbarrier", "more arrivals than the phase expects", lane};
  if (barrier.pending || barrier.pending_bytes) return;
  barrier.pending = barrier.count, barrier.completed = barrier.arriving, ++barrier.phase;
  for (int index : each(std::exchange(barrier.sleeping_warps, 0))) warp.block.warps[index].at_barrier = false;
  warp.block.polls = 0;
}

InstructionSet mbarrier_instructions() { return {{"mbarrier", mbarrier}}; }

}  // namespace emulator
