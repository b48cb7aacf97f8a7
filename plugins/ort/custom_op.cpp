#include "ort/custom_op.h"

#include <atomic>

#include "ort/inference.h"

namespace kvplug::ort {
namespace {

const OpSchema& schema_of(const CustomOp* op) { return static_cast<const CpuOp*>(op)->schema; }

void parallel_for(const KernelContext* context, int64_t count, const std::function<void(int64_t)>& task) {
  if (count == 1) return task(0);
  struct Shared {
    const std::function<void(int64_t)>& task;
    std::atomic<int64_t> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } shared{task};
  // The pool deals its indices out in ranges. Drawing from one counter keeps the tasks' order.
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

// One node. Runs may share it, so it does not change after its creation.
struct Kernel {
  const CpuOp& op;
  const Attributes attributes;
  const cpu::Kernels& kernels;

  void run(KernelContext* context) const {
    const auto threads = [=](int64_t count, const auto& task) { parallel_for(context, count, task); };
    const auto warn_once = [=](const char* message) {
      static std::atomic<bool> warned{false};  // for the process: every layer of a model has the same fault
      if (warned.exchange(true)) return;
      const Logger* logger;
      expect(KernelContext_GetLogger(context, &logger));
      expect(Logger_LogMessage(logger, kWarning, message, "kvplug", 0, ""));
    };
    op.body(Call(op.schema, attributes, context), {{kernels, threads}, warn_once});
  }
};

}  // namespace

CpuOp::CpuOp(OpSchema schema, Compute body) : CustomOp{}, schema(std::move(schema)), body(body) {
  version = kApiVersion;
  name = [](const CustomOp* op) { return schema_of(op).name.c_str(); };
  provider = [](const CustomOp*) { return "CPUExecutionProvider"; };
  first_opset = [](const CustomOp*) { return 1; };
  last_opset = [](const CustomOp*) { return 1; };

  // Inputs of any type get through, because Call's refusal says more than ONNX Runtime's would.
  input_count = [](const CustomOp* op) { return schema_of(op).inputs.size(); };
  input_type = [](const CustomOp*, size_t) { return kAnyType; };
  input_is_optional = [](const CustomOp* op, size_t i) { return int(!schema_of(op).inputs[i].required); };
  input_memory = [](const CustomOp*, size_t) { return 0; };

  // ONNX Runtime 1.20 refuses an output of any type unless it is optional.
  output_count = [](const CustomOp* op) { return schema_of(op).outputs.size(); };
  output_type = [](const CustomOp*, size_t) { return kAnyType; };
  output_is_optional = [](const CustomOp*, size_t) { return 1; };
  infer_outputs = [](const CustomOp* op, InferContext* context) -> Status* {
    succeeded(guarded(schema_of(op).name, [&] { ort::infer_outputs(schema_of(op), context); }));
    return nullptr;
  };

  create_kernel = [](const CustomOp* op, const void*, const KernelInfo* info, void** kernel) {
    return guarded(schema_of(op).name, [&] {
      *kernel = new Kernel{*static_cast<const CpuOp*>(op), Attributes(schema_of(op), info), cpu::select_kernels()};
    });
  };
  compute = [](void* data, KernelContext* context) {
    const Kernel& kernel = *static_cast<const Kernel*>(data);
    return guarded(kernel.op.schema.name, [&] { kernel.run(context); });
  };
  destroy_kernel = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
}

}  // namespace kvplug::ort
