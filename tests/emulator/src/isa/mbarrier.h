// What copies need of mbarriers.
#pragma once

#include "machine/block.h"

namespace emulator {

// Throws unless an initialisation of that address is ordered before the lane.
Mbarrier& mbarrier_at(Warp& warp, int lane, uint64_t address);

// Counts arrivals and bytes off, and ends the phase if they were the last.
void count_down(Warp& warp, int lane, Mbarrier& barrier, int64_t arrivals, int64_t bytes);

}  // namespace emulator
