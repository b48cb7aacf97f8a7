#include "ort/cpu_op.h"

#include <atomic>

namespace kvplug::ort {
namespace {

void parallel_for(const KernelContext* context, int64_t count, const std::function<void(int64_t)>& task) {
  if (count == 1) return task(0);
  struct Shared {
    const std::function<void(int64_t)>& task;
    std::atomic<int64_t> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } shared{task};
  // The thread pool hands out its indices in ranges. Taking them from one counter starts the tasks in order.
  const auto work = [](void* data, size_t) {
    Shared& shared = *static_cast<Shared*>(data);
    try {
      shared.task(shared.next++);
    } catch (...) {
      if (!shared.failed.exchange(true)) shared.error = std::current_exception();
    }
  };
  expect(KernelContext_ParallelFor(context, work, count, 0, &shared));
  if (shared.error) std::rethrow_exception(shared.error);
}

class CpuNode : public Node {
 public:
  CpuNode(const OpSchema& schema, const KernelInfo* info, Compute body) : Node(schema, info), body_(body) {}

  void run(const Call& call) const override { body_(call, executor_for(call, kernels_)); }

 private:
  const Compute body_;
  const cpu::Kernels& kernels_ = cpu::select_kernels();
};

}  // namespace

cpu::Executor executor_for(const Call& call, const cpu::Kernels& kernels) {
  return {kernels, [&call](int64_t count, const auto& task) { parallel_for(call.context(), count, task); }};
}

CpuOp::CpuOp(std::vector<OpVersion> versions) : Op(std::move(versions)) {
  provider = [](const CustomOp*) { return "CPUExecutionProvider"; };
}

Node* CpuOp::create_node(const OpVersion& version, const KernelInfo* info) const {
  ++cpu_nodes;
  return new CpuNode(version.schema, info, version.on_cpu);
}

}  // namespace kvplug::ort
