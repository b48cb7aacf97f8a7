#include "ort/cuda_op.h"

#include <cstdlib>

#include "ort/cache_copy.h"
#include "ort/cuda_driver.h"
#include "ort/planner.h"

namespace kvplug::ort {
namespace {

// Scratch memory from the provider's arena, as its own kernels use. The arena reuses freed memory only for work that
// comes later on the same stream or waits for it, so this can be freed as soon as the launches are queued.
class Workspace {
 public:
  Workspace(const KernelContext* context, size_t bytes) {
    if (!bytes) return;
    Value* on_device;
    const MemoryInfo* place;
    Allocator* allocator;
    expect(KernelContext_GetInput(context, 0, &on_device));
    expect(GetTensorMemoryInfo(on_device, &place));
    expect(KernelContext_GetAllocator(context, place, &allocator));
    allocator_.reset(allocator);
    expect(KernelContext_GetScratchBuffer(context, place, bytes, &data_));
    if (!data_) throw std::runtime_error(text("there is no device memory for a workspace of ", bytes, " bytes."));
  }

  ~Workspace() {
    if (data_) succeeded(AllocatorFree(allocator_.get(), data_));
  }

  void* data() const { return data_; }

 private:
  std::unique_ptr<Allocator, std::decay_t<decltype(ReleaseAllocator)>> allocator_;
  void* data_ = nullptr;
};

bool checking_asked() {
  const char* value = std::getenv("KVPLUG_CUDA_CHECK");
  return value && *value && std::string_view(value) != "0";
}

class CudaNode : public Node {
 public:
  using Node::Node;

  void run(const Call& call) const override {
    void* stream;
    expect(KernelContext_GetGPUComputeStream(call.context(), &stream));
    const cuda::StreamContext context(stream);
    const std::shared_ptr<const Plan> plan =
        checking_ ? checked_plan(description_, call, stream) : find_plan(description_, call, context.id());

    std::vector<uint64_t> addresses;
    const auto add = [&](const void* data) { addresses.push_back(reinterpret_cast<uint64_t>(data)); };
    for (const Tensor& input : call.inputs()) add(input.data);
    addresses.resize(schema.inputs.size());
    for (const TensorSchema& output : schema.outputs) add(call.output(output.name));
    const Workspace workspace(call.context(), plan->workspace_bytes());
    add(workspace.data());
    add(nullptr);
    plan->launch(addresses, stream, [&] { note_cache_copy(call); });
  }

 private:
  const std::string description_ = describe(schema, attributes);
  const bool checking_ = checking_asked();
};

}  // namespace

CudaOp::CudaOp(std::vector<OpVersion> versions) : Op(std::move(versions)) {
  provider = [](const CustomOp*) { return "CUDAExecutionProvider"; };
}

Node* CudaOp::create_node(const OpVersion& version, const KernelInfo* info) const {
  require_planner();  // so that the session fails to load, and not its first run
  return new CudaNode(version.schema, info);
}

}  // namespace kvplug::ort
