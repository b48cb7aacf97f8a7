// A warp's lanes, and sets of them.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace emulator {

constexpr int kLanes = 32;
constexpr int kMaxWarps = 32;
constexpr int kGroupWarps = 4;  // of a warpgroup

using LaneMask = uint32_t;
constexpr LaneMask kAllLanes = ~0u;

template <class T>
using PerLane = std::array<T, kLanes>;

constexpr LaneMask lane_bit(int lane) { return 1u << lane; }
constexpr int first_lane(LaneMask lanes) { return std::countr_zero(lanes); }

// The positions of a mask's set bits: `for (int lane : each(mask))`.
struct each {
  explicit each(uint32_t mask) : rest(mask) {}
  each begin() const { return *this; }
  each end() const { return each(0); }
  int operator*() const { return std::countr_zero(rest); }
  void operator++() { rest &= rest - 1; }
  bool operator==(const each&) const = default;

  uint32_t rest;
};

}  // namespace emulator
