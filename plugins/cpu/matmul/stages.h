// Several parallel loops, each of which needs the one before it, in one hand-off to the thread pool.
#pragma once

#include <span>

#include "cpu/executor.h"

namespace kvplug::cpu::matmul {

struct Stage {
  int64_t tasks = 0;
  std::function<void(int64_t task)> run{};
  // Is told a worker's first task before that waits for the stage before, so that memory is read meanwhile.
  std::function<void(int64_t task)> prefetch{};
};

// Each worker takes a run of neighbouring tasks, so that it streams through the weights, and then helps the others.
// None waits for a task that has not started, so any number of threads may serve the workers.
void run_stages(const Executor& executor, int64_t workers, std::span<const Stage> stages);

}  // namespace kvplug::cpu::matmul
