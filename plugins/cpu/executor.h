#pragma once

#include <cstdint>
#include <functional>

#include "cpu/kernels.h"

namespace kvplug::cpu {

// What an op runs on: a set of kernels, and the host's threads.
struct Executor {
  const Kernels& kernels;
  // Runs task(0) to task(count - 1), starting them in that order, and passes on the first exception.
  std::function<void(int64_t count, const std::function<void(int64_t)>& task)> parallel_for;

  // Runs rows(first, end) over [0, count), in pieces large enough to be worth a thread.
  template <class Rows>
  void for_rows(int64_t count, int64_t row_elements, Rows rows) const {
    const int64_t piece = 1 + (1 << 15) / row_elements;
    parallel_for((count + piece - 1) / piece,
                 [&](int64_t i) { rows(i * piece, count < (i + 1) * piece ? count : (i + 1) * piece); });
  }
};

}  // namespace kvplug::cpu
