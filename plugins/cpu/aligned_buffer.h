#pragma once

#include <cstdint>
#include <memory>

namespace kvplug::cpu {

// Uninitialised floats in whole cache lines. It only grows, and growing drops the contents.
class AlignedBuffer {
 public:
  float* reserve(int64_t floats) {
    if (floats > capacity_) {
      lines_.reset(new Line[(floats + 15) / 16]);
      capacity_ = floats;
    }
    return data();
  }

  float* data() const { return reinterpret_cast<float*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

}  // namespace kvplug::cpu
