#include "checks/grid_order.h"

namespace emulator {
namespace {

void raise_to(uint32_t& value, uint32_t floor) { value = std::max(value, floor); }

}  // namespace

void GridOrder::begin_block() {
  releases_.emplace_back();
  fences_.clear();
  observed_.clear();
  acquired_.clear();
}

GridOrder::Cover GridOrder::cover_of(Actor actor) const {
  Cover cover;
  cover.horizons.resize(block_.warps());
  for (int warp = 0; warp < block_.warps(); ++warp) {
    for (int lane = 0; lane <= kWholeWarp; ++lane) cover.horizons[warp][lane] = block_.horizon({warp, lane}, actor);
  }
  for (const Receipt& receipt : acquired_) {
    if (block_.precedes(receipt.stamp, actor)) raise_to(cover.inherited[receipt.address], receipt.count);
  }
  // What the thread does from here on must fall outside the cover.
  block_.tick();
  return cover;
}

// Keeps a polling loop from growing the list.
void GridOrder::note(std::vector<Receipt>& receipts, const Receipt& receipt) const {
  const bool known = std::ranges::any_of(receipts, [&](const Receipt& old) {
    return old.address == receipt.address && old.count >= receipt.count &&
           block_.precedes(old.stamp, receipt.stamp.actor());
  });
  if (!known) receipts.push_back(receipt);
}

void GridOrder::fence(const Stamp& stamp, bool acquires, bool releases) {
  for (const Receipt& seen : observed_) {
    if (acquires && block_.precedes(seen.stamp, stamp.actor())) note(acquired_, {stamp, seen.address, seen.count});
  }
  if (releases) fences_.push_back({stamp, cover_of(stamp.actor())});
}

void GridOrder::strong_write(const Stamp& stamp, uint64_t address, bool releases) {
  Cover cover = releases ? cover_of(stamp.actor()) : Cover{};
  for (const Fence& fence : fences_) {
    if (!block_.precedes(fence.stamp, stamp.actor())) continue;
    cover.horizons.resize(block_.warps());
    for (int warp = 0; warp < block_.warps(); ++warp) {
      for (int lane = 0; lane <= kWholeWarp; ++lane) {
        raise_to(cover.horizons[warp][lane], fence.cover.horizons[warp][lane]);
      }
    }
    for (const auto& [source, count] : fence.cover.inherited) raise_to(cover.inherited[source], count);
  }
  if (cover.horizons.empty()) return;
  Releases& carried = carried_[address];
  for (const auto& [source, count] : cover.inherited) raise_to(carried[source], count);
  releases_.back().push_back({address, carried[address]++, std::move(cover)});
}

void GridOrder::strong_read(const Stamp& stamp, uint64_t address, bool acquires) {
  const auto found = carried_.find(address);
  if (found == carried_.end()) return;
  for (const auto& [source, count] : found->second) note(acquires ? acquired_ : observed_, {stamp, source, count});
}

bool GridOrder::precedes(const Stamp& earlier, Actor actor) const {
  for (const Release& release : releases_[block_.block_of(earlier)]) {
    if (earlier.time >= release.cover.horizons[earlier.warp][earlier.lane]) continue;
    for (const Receipt& receipt : acquired_) {
      const bool received = receipt.address == release.address && receipt.count > release.position;
      if (received && block_.precedes(receipt.stamp, actor)) return true;
    }
  }
  return false;
}

}  // namespace emulator
