// Finds conflicting accesses that nothing orders, whichever of them the emulator happened to run first.
#pragma once

#include <vector>

#include "checks/grid_order.h"
#include "checks/shadow.h"

namespace emulator {

class RaceDetector {
 public:
  RaceDetector(const char* check, const BlockOrder& block, const GridOrder& grid)
      : check_(check), block_(block), grid_(grid) {}

  // Returns whether all the bytes had been written.
  bool access(const Stamp& stamp, uint64_t address, uint32_t bytes);

  // A cp.async becomes a write by the thread that waited for it, or one that an mbarrier tracks.
  void land_copy(uint64_t address, uint32_t bytes, Use use);

  // A wgmma reads a line at any time from its issue to its wait. The first returns whether the line had been written.
  bool begin_async_read(const Stamp& issue, uint64_t address);
  void end_async_read(const Stamp& issue, uint64_t address);

  void clear() { shadow_.clear(); }

 private:
  // A write must follow every earlier read. It is enough to keep the latest, and the latest by another lane, by each
  // other warp and by another block, since a barrier that orders one of those orders all before it.
  enum Reader { kLatest, kOtherLane, kOtherWarp, kOtherBlock, kReaders };

  struct Cell {
    Stamp write;
    std::array<Stamp, kReaders> reads;
    std::vector<Stamp> further_warps;  // a named barrier may order the last two readers, and not these
  };

  bool conflict(const Stamp& earlier, const Stamp& stamp) const;
  void keep_other_warp(Cell& cell, const Stamp& stamp) const;
  void read(Cell& cell, const Stamp& stamp, uint64_t address) const;
  void write(Cell& cell, const Stamp& stamp, uint64_t address) const;
  [[noreturn]] void report(const Stamp& earlier, const Stamp& stamp, uint64_t address) const;

  const char* check_;
  const BlockOrder& block_;
  const GridOrder& grid_;
  Shadow<Cell> shadow_;
};

}  // namespace emulator
