// The few CUDA driver calls that launching a plan needs. The driver is loaded at first use, so the library needs no
// CUDA to build, or to run on the CPU. Failures are thrown.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvplug::cuda {

struct Launch {
  void* function;
  uint32_t grid_x, grid_y, threads, shared_bytes;
  bool programmatic_launch;  // programmatic dependent launch
};

void launch(const Launch& launch, void* params, void* stream);
void copy(uint64_t target, uint64_t source, size_t bytes, void* stream);

// Makes a stream's context the current one for a while: a worker thread may have none, or another device's.
class StreamContext {
 public:
  explicit StreamContext(void* stream);
  StreamContext(const StreamContext&) = delete;
  ~StreamContext();

  // Unlike a handle, an id is never reused for another context.
  uint64_t id() const { return id_; }

 private:
  uint64_t id_;
};

}  // namespace kvplug::cuda
