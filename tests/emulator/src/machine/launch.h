// One run of a kernel over a grid.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "error.h"
#include "ptx/kernel.h"

namespace emulator {

inline uint64_t volume(const Dim3& size) { return uint64_t{size[0]} * size[1] * size[2]; }

inline Dim3 coordinates(uint64_t index, const Dim3& size) {
  return {static_cast<uint32_t>(index % size[0]), static_cast<uint32_t>(index / size[0] % size[1]),
          static_cast<uint32_t>(index / size[0] / size[1])};
}

inline std::string listed(const Dim3& size) { return concat(size[0], ", ", size[1], ", ", size[2]); }

struct Launch {
  Dim3 grid, block;
  uint32_t shared_bytes;           // dynamic
  bool overlaps_previous = false;  // programmatic stream serialization
  int device = 0;
  std::vector<uint8_t> parameters;
};

// What tests ask for beside the driver's API.
struct Controls {
  std::optional<uint64_t> shuffle_seed;
  int open_profiles = 0;
  std::vector<std::string> profiles;  // a JSON object for each launch
};

Controls& controls();

// Throws an Error with the diagnosis of the first fault.
void run(const Kernel& kernel, const Launch& launch);

}  // namespace emulator
