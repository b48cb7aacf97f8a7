#include "cpu/pipeline.h"

#include <atomic>
#include <span>
#include <thread>

namespace kvplug::cpu {
namespace {

// A longer wait means that the awaited thread has lost its core, perhaps to this one.
constexpr int kSpinsBeforeYielding = 1 << 10;
// What a waiting worker fetches must still be in its L2 cache when it is needed.
constexpr int64_t kPrefetchBytes = 512 * 1024;

// One worker's part in one stage. A line takes some 100 ns to reach a distant core, so no line is written by all.
struct alignas(128) Share {
  std::atomic<int64_t> taken{0};     // of its tasks, by any worker
  std::atomic<int64_t> finished{0};  // by this worker, of anyone's tasks
};

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

class Progress {
 public:
  Progress(int64_t workers, std::span<const std::unique_ptr<const Stage>> stages)
      : workers_(workers), stages_(stages), shares_(stages.size() * workers) {}

  void work(int64_t worker) {
    try {
      for (size_t stage = 0; stage < stages_.size(); ++stage) {
        __builtin_prefetch(&share(stage, worker), 1);
        if (stage && !wait_to_start(stage, worker)) return;
        run_stage(stage, worker);
      }
    } catch (...) {
      failed_ = true;
      throw;
    }
  }

 private:
  Share& share(size_t stage, int64_t worker) { return shares_[stage * workers_ + worker]; }

  int64_t first_task(const Stage& stage, int64_t owner) const {
    return (stage.tasks * owner + workers_ - 1) / workers_;
  }

  void run_stage(size_t index, int64_t worker) {
    const Stage& stage = *stages_[index];
    int64_t finished = 0;
    for (int64_t i = 0; i < workers_; ++i) {
      const int64_t owner = (worker + i) % workers_, before = finished;
      const int64_t first = first_task(stage, owner), count = first_task(stage, owner + 1) - first;
      std::atomic<int64_t>& taken = share(index, owner).taken;
      // Reading first leaves the line with its owner when there is nothing to take.
      for (int64_t task; count && taken < count && (task = taken++) < count; ++finished) {
        if (!finished) stage.enter();
        stage.run(first + task);
      }
      if (finished > before) share(index, worker).finished.store(finished, std::memory_order_release);
    }
  }

  bool is_finished(size_t stage) {
    int64_t finished = 0;
    for (int64_t worker = 0; worker < workers_; ++worker) finished += share(stage, worker).finished;
    return finished == stages_[stage]->tasks;
  }

  // Returns false if another worker has failed.
  bool wait_to_start(size_t index, int64_t worker) {
    const Stage& stage = *stages_[index];
    const int64_t end = first_task(stage, worker + 1);
    int64_t next = first_task(stage, worker), fetched = 0, spins = 0;
    while (!is_finished(index - 1)) {
      if (failed_) return false;
      if (next < end && fetched < kPrefetchBytes) {
        fetched += stage.prefetch(next++);
      } else if (++spins < kSpinsBeforeYielding) {
        relax();
      } else {
        std::this_thread::yield();
      }
    }
    return true;
  }

  const int64_t workers_;
  const std::span<const std::unique_ptr<const Stage>> stages_;
  std::vector<Share> shares_;
  std::atomic<bool> failed_{false};
};

}  // namespace

void Pipeline::run() const {
  Progress progress(workers_, stages_);
  executor_.parallel_for(workers_, [&](int64_t worker) { progress.work(worker); });
}

}  // namespace kvplug::cpu
