// Which accesses of finished blocks happen before those of the running one.
//
// The chain is: access, fence, strong write | strong read of the same address, fence, access. Each step on one side
// of the bar must follow the last in that block's own order, so it may be taken by another thread after a barrier.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "checks/block_order.h"

namespace emulator {

class GridOrder {
 public:
  explicit GridOrder(BlockOrder& block) : block_(block) {}

  void begin_block();
  void fence(const Stamp& stamp, bool acquires, bool releases);
  void strong_write(const Stamp& stamp, uint64_t address, bool releases);
  void strong_read(const Stamp& stamp, uint64_t address, bool acquires);
  bool precedes(const Stamp& earlier, Actor actor) const;

 private:
  // For each address, how many of the releases to it.
  using Releases = std::map<uint64_t, uint32_t>;

  // What a fence makes visible.
  struct Cover {
    std::vector<std::array<Time, kLanes + 1>> horizons;  // by warp and lane
    Releases inherited;
  };
  struct Fence {
    Stamp stamp;
    Cover cover;
  };
  struct Release {
    uint64_t address;
    uint32_t position;
    Cover cover;
  };
  struct Receipt {
    Stamp stamp;
    uint64_t address;
    uint32_t count;
  };

  Cover cover_of(Actor actor) const;
  void note(std::vector<Receipt>& receipts, const Receipt& receipt) const;

  BlockOrder& block_;
  std::unordered_map<uint64_t, Releases> carried_;  // what a strong read of each address receives
  std::vector<std::vector<Release>> releases_;      // by block
  std::vector<Fence> fences_;                       // this and the next two: of the running block
  std::vector<Receipt> observed_, acquired_;
};

}  // namespace emulator
