#include "cpu/matmul/stages.h"

#include <atomic>
#include <thread>
#include <vector>

namespace kvplug::cpu::matmul {
namespace {

// A longer wait means that the awaited thread has lost its core, perhaps to this one.
constexpr int kSpinsBeforeYielding = 1 << 14;

struct alignas(64) Counter {
  std::atomic<int64_t> value{0};
};

class Progress {
 public:
  Progress(int64_t workers, std::span<const Stage> stages)
      : workers_(workers), stages_(stages), counters_(stages.size() * (workers + 1)) {}

  void work(int64_t worker) {
    try {
      for (size_t index = 0; index < stages_.size(); ++index) {
        const Stage& stage = stages_[index];
        if (stage.prefetch && stage.tasks) stage.prefetch(first_task(stage, worker));
        if (index && !wait_for(index - 1)) return;
        int64_t count = 0;
        for (int64_t i = 0; i < workers_; ++i) count += run_share(index, (worker + i) % workers_);
        if (count && index + 1 < stages_.size()) finished(index) += count;
      }
    } catch (...) {
      failed_ = true;
      throw;
    }
  }

 private:
  int64_t first_task(const Stage& stage, int64_t share) const { return stage.tasks * share / workers_; }
  std::atomic<int64_t>& taken(size_t stage, int64_t share) { return counters_[stage * (workers_ + 1) + share].value; }
  std::atomic<int64_t>& finished(size_t stage) { return taken(stage, workers_); }

  // Runs what is left of a worker's share, and returns how many tasks that was.
  int64_t run_share(size_t index, int64_t share) {
    const Stage& stage = stages_[index];
    const int64_t first = first_task(stage, share), end = first_task(stage, share + 1);
    int64_t count = 0;
    for (int64_t task; first < end && (task = first + taken(index, share)++) < end; ++count) stage.run(task);
    return count;
  }

  bool wait_for(size_t stage) {
    for (int64_t spins = 0; finished(stage) < stages_[stage].tasks; ++spins) {
      if (failed_) return false;
      if (spins > kSpinsBeforeYielding) std::this_thread::yield();
    }
    return true;
  }

  const int64_t workers_;
  const std::span<const Stage> stages_;
  std::vector<Counter> counters_;
  std::atomic<bool> failed_{false};
};

}  // namespace

void run_stages(const Executor& executor, int64_t workers, std::span<const Stage> stages) {
  Progress progress(workers, stages);
  executor.parallel_for(workers, [&](int64_t worker) { progress.work(worker); });
}

}  // namespace kvplug::cpu::matmul
