// Contexts, and each thread's stack of them.
#pragma once

#include <cstdint>

namespace emulator {

struct Context {
  int device;
  uint64_t id = 0;  // never reused; 0 once destroyed. A primary context keeps its address through a reset.
  int retains = 0;
};

Context& current_context();
Context* find_context(uint64_t id);

}  // namespace emulator
