// Which accesses in the running block happen before which: vector clocks over warps, and over the lanes of each.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "checks/stamp.h"

namespace emulator {

class BlockOrder {
 public:
  // For each warp, the time before which all its accesses are known.
  using Clock = std::array<Time, kMaxWarps>;

  // What a warp, or a barrier, knows. A copy that is left to an mbarrier is known only through that. And wgmma, which
  // reads through the async proxy, sees a write only if it was known to a warp that then ran a proxy fence.
  struct Knowledge {
    Clock accesses{}, copies{}, fenced_accesses{}, fenced_copies{};
  };

  explicit BlockOrder(int warps) : views_(warps) {}

  int warps() const { return views_.size(); }
  Time now() const { return now_; }
  Time tick() { return ++now_; }

  // Clocks need no reset: what they hold is older than anything the new block will do.
  void begin_block() { starts_.push_back(start_ = tick()); }
  bool in_this_block(const Stamp& stamp) const { return stamp.time >= start_; }
  int this_block() const { return starts_.size() - 1; }
  int block_of(const Stamp& stamp) const { return std::ranges::upper_bound(starts_, stamp.time) - starts_.begin() - 1; }

  // The time before which `from`'s accesses are ordered before what `to` does next.
  Time horizon(Actor from, Actor to) const {
    const View& view = views_[to.warp];
    const Time known = view.known.accesses[from.warp];
    if (from.warp != to.warp || from.lane == kWholeWarp || to.lane == kWholeWarp) return known;
    return from.lane == to.lane ? now_ + 1 : std::max(known, view.lanes[to.lane][from.lane]);
  }

  bool precedes(const Stamp& earlier, Actor actor) const {
    if (is_tracked(earlier.use)) return earlier.time < views_[actor.warp].known.copies[earlier.warp];
    return earlier.time < horizon(earlier.actor(), actor);
  }

  bool is_fenced(const Stamp& write, int warp) const {
    const Knowledge& known = views_[warp].known;
    return write.time < (is_tracked(write.use) ? known.fenced_copies : known.fenced_accesses)[write.warp];
  }

  void sync_warp(int warp) { views_[warp].known.accesses[warp] = tick(); }

  void sync_lanes(int warp, LaneMask lanes) {
    auto& known = views_[warp].lanes;
    Clock joined{};
    for (int lane : each(lanes)) join(joined, known[lane]);
    tick();
    for (int lane : each(lanes)) joined[lane] = now_;
    for (int lane : each(lanes)) known[lane] = joined;
  }

  void release(int warp, Knowledge& barrier) {
    join(barrier, views_[warp].known);
    barrier.accesses[warp] = tick();
  }

  void release_copies(int warp, Knowledge& barrier) { barrier.copies[warp] = tick(); }
  void acquire(int warp, const Knowledge& barrier) { join(views_[warp].known, barrier); }

  void arrive(int warp, Knowledge& barrier) {
    sync_warp(warp);
    join(barrier, views_[warp].known);
  }

  void fence_proxy(int warp) {
    Knowledge& known = views_[warp].known;
    join(known.fenced_accesses, known.accesses);
    join(known.fenced_copies, known.copies);
    known.fenced_accesses[warp] = tick();
  }

 private:
  struct View {
    Knowledge known;
    PerLane<Clock> lanes{};  // what each lane knows of the others from synchronising part of the warp
  };

  static void join(Clock& into, const Clock& other) {
    for (size_t index = 0; index < into.size(); ++index) into[index] = std::max(into[index], other[index]);
  }

  static void join(Knowledge& into, const Knowledge& other) {
    join(into.accesses, other.accesses), join(into.fenced_accesses, other.fenced_accesses);
    join(into.copies, other.copies), join(into.fenced_copies, other.fenced_copies);
  }

  std::vector<View> views_;
  std::vector<Time> starts_;
  Time now_ = 0, start_ = 0;
};

}  // namespace emulator
