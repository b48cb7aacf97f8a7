// Several parallel loops, each of which needs the one before it, in one hand-off to the thread pool.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/executor.h"

namespace kvplug::cpu {

// Each worker takes a run of neighbouring tasks, so that it streams through the weights, and then helps the others.
struct Stage {
  int64_t tasks = 0;

  virtual ~Stage() = default;
  // Runs on a worker's thread before the first task that it takes.
  virtual void enter() const {}
  virtual void run(int64_t task) const = 0;
  // Starts to fetch a task's weights while its worker waits for the stage before. Returns their size in bytes.
  virtual int64_t prefetch(int64_t) const { return 0; }
};

template <class Body>
struct Loop : Stage {
  Body body;

  Loop(int64_t count, Body body) : body(body) { tasks = count; }
  void run(int64_t task) const override { body(task); }
};

class Pipeline {
 public:
  // `threads` is how many the executor is thought to have. Only the speed depends on it.
  Pipeline(const Executor& executor, int64_t threads) : executor_(executor), threads_(threads) {}

  const Kernels& kernels() const { return executor_.kernels; }
  int64_t threads() const { return threads_; }

  // `workers` is how many threads the stage is worth waking.
  template <class Kind>
  void add(Kind stage, int64_t workers = 1) {
    if (!stage.tasks) return;
    stages_.push_back(std::make_unique<Kind>(std::move(stage)));
    workers_ = std::clamp(workers, workers_, threads_);
  }

  // No worker waits for a task that has not started, so any number of threads may serve the workers.
  void run() const;

 private:
  const Executor& executor_;
  const int64_t threads_;
  int64_t workers_ = 1;
  std::vector<std::unique_ptr<const Stage>> stages_;
};

}  // namespace kvplug::cpu
