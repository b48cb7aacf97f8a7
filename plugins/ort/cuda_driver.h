// The little of the CUDA driver that replaying a plan takes. It is loaded at the first use, so that the library needs
// no CUDA to be built, or to run on the CPU. Failures are thrown.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvplug::cuda {

struct Launch {
  void* function;
  uint32_t grid_x, grid_y, threads, shared_bytes;
  bool starts_early;
};

void launch(const Launch& launch, void* params, void* stream);
void copy(uint64_t target, uint64_t source, size_t bytes, void* stream);

// Makes a stream's context the current one for a while: a worker thread may have none, or another device's.
class StreamContext {
 public:
  explicit StreamContext(void* stream);
  StreamContext(const StreamContext&) = delete;
  ~StreamContext();

  // Unlike a context's handle, it is never used again for another.
  uint64_t id() const { return id_; }

 private:
  uint64_t id_;
};

}  // namespace kvplug::cuda
