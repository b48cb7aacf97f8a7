// The native half of the stand-in for the CUDA provider: see cuda_provider.py. It is a custom-op library that registers
// kvplug's through an altered API table. No Python runs here, so that tests can see when the product asks for the GIL.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <mutex>

#include "ort/tensor.h"

using namespace kvplug::ort;

namespace {

constexpr const char *kCpu = "CPUExecutionProvider", *kCuda = "CUDAExecutionProvider";

Status* (*register_product)(SessionOptions*, const ApiBase*);
Status* (*product_compute)(void*, KernelContext*);
std::array<const void*, 278> altered;

// Set while a session that is on the provider loads or runs.
thread_local void *context, *stream;
thread_local std::vector<void*> lent;

template <class... Arguments>
int try_driver(const char* name, Arguments... arguments) {
  static const auto look_up = reinterpret_cast<int (*)(const char*, void*, int, uint64_t, int*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2"));
  int (*function)(Arguments...);
  look_up(name, &function, 12000, 0, nullptr);
  return function(arguments...);
}

// The context is current for this call alone: the product must find it by itself.
template <class... Arguments>
void driver(const char* name, Arguments... arguments) {
  try_driver("cuCtxPushCurrent", context);
  if (const int status = try_driver(name, arguments...)) {
    std::fprintf(stderr, "The stand-in's %s failed with %d.\n", name, status);
    std::abort();
  }
  try_driver("cuCtxPopCurrent", nullptr);
}

// ONNX Runtime's own tensors are on the host. The emulator knows each, to the byte, while a node uses it.
std::mutex lock;
std::map<void*, int> borrowers;

void lend(const Tensor& tensor) {
  constexpr int kMemoryType = 2;
  const std::lock_guard guard(lock);
  int type;
  if (!tensor.elements()) return;
  if (!borrowers.contains(tensor.data)) {
    if (!try_driver("cuPointerGetAttribute", &type, kMemoryType, tensor.data)) return;
    driver("cuMemHostRegister", tensor.data, tensor.elements() * kvplug::element_bytes(tensor.type), 0u);
  }
  ++borrowers[tensor.data];
  lent.push_back(tensor.data);
}

Status* compute(void* node, KernelContext* call) {
  Status* status = product_compute(node, call);
  const std::lock_guard guard(lock);
  for (void* data : lent) {
    if (--borrowers[data]) continue;
    borrowers.erase(data);
    driver("cuMemHostUnregister", data);
  }
  lent.clear();
  return status;
}

Status* get_data(Value* value, void** data) {
  if (stream) lend(Tensor::of(value));
  return GetTensorMutableData(value, data);
}

// In a session on the provider, the CPU ops and the CUDA ops change places.
Status* add_op(Domain* domain, CustomOp* op) {
  if (std::string_view(op->provider(op)) == kCuda) {
    op->provider = [](const CustomOp*) { return stream ? kCpu : kCuda; };
    product_compute = op->compute;
    op->compute = compute;
  } else {
    op->provider = [](const CustomOp*) { return stream ? kCuda : kCpu; };
  }
  return CustomOpDomain_Add(domain, op);
}

Status* get_stream(const KernelContext*, void** result) {
  *result = stream;
  return nullptr;
}

// From the emulator, which then catches a workspace that is too small, read before it is written, or freed too soon.
Status* get_scratch(const KernelContext*, const MemoryInfo*, size_t bytes, void** data) {
  driver("cuMemAllocAsync", data, bytes, stream);
  return nullptr;
}

Status* free_scratch(Allocator*, void* data) {
  driver("cuMemFreeAsync", data, stream);
  return nullptr;
}

template <class Function>
void alter(size_t slot, Function* function) {
  altered[slot] = reinterpret_cast<const void*>(function);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void stand_in_for(decltype(register_product) entry) { register_product = entry; }

void use_stream(void* its_context, void* its_stream) { context = its_context, stream = its_stream; }

Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  static std::once_flag once;
  std::call_once(once, [&] {
    api_table = base->get_api(kApiVersion);
    std::copy_n(api_table, altered.size(), altered.begin());
    alter(27, add_op);
    alter(51, get_data);
    alter(76, free_scratch);
    alter(193, get_stream);
    alter(277, get_scratch);
  });
  const ApiBase altered_base{[](uint32_t) -> const void* const* { return altered.data(); }, base->get_version};
  return register_product(options, &altered_base);
}
}
#pragma GCC visibility pop
