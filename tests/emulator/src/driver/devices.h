// The emulated cards.
#pragma once

#include <cstdint>

namespace emulator {

constexpr int kKiB = 1024;
constexpr int kDefaultSharedLimit = 48 * kKiB;

struct Card {
  int architecture, multiprocessors;
  int shared_kib, block_shared_kib;  // of a multiprocessor, and the most that a block may opt in to
  int max_threads, max_blocks;       // of a multiprocessor
  int l2_mib, memory_gib, memory_mhz, bus_bits;

  uint64_t memory_bytes() const { return static_cast<uint64_t>(memory_gib) << 30; }
};

const Card& card(int ordinal);

}  // namespace emulator
