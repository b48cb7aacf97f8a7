#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ort/cuda_driver.h"

namespace kvplug::ort {

// The Plan of py_plugins/kvplug/cuda/plan.py, with its kernels loaded. It never changes, so threads can share it.
class Plan {
 public:
  // Decodes what py_plugins/kvplug/ort/planner_callback.py has encoded.
  explicit Plan(std::string_view encoded);

  size_t workspace_bytes() const { return workspace_bytes_; }
  // `addresses` has the schema's inputs, its outputs, the workspace, and a null for any other name. This neither waits
  // nor allocates on the device, so it can be captured in a graph.
  void launch(const std::vector<uint64_t>& addresses, void* stream, const std::function<void()>& on_copy) const;

 private:
  struct Alignment {
    size_t tensor, bytes;
    std::string name;
  };
  struct Copy {
    size_t target, source, bytes;
  };
  struct Pointer {
    size_t tensor, offset;
  };
  struct Launch {
    cuda::Launch shape;
    std::vector<Pointer> pointers;
    std::string constants;
  };

  size_t workspace_bytes_;
  std::vector<Alignment> alignments_;
  std::vector<Copy> copies_;
  std::vector<Launch> launches_;
};

}  // namespace kvplug::ort
