// The null device's CUDA runtime and cuBLAS. Memory, streams and graphs are the emulator's; kernels do nothing.
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "device.h"

namespace null_device {
namespace {

struct Dim3 {
  unsigned x, y, z;
};

struct LaunchConfig {
  Dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

thread_local LaunchConfig configured;
thread_local int last_error = 0;

// The runtime and the driver give the statuses that arise here the same numbers.
int noted(int status) { return status ? last_error = status : 0; }

int use_device(int device) {
  void* context;
  emulated("cuInit", 0u);
  if (const int status = emulated("cuDevicePrimaryCtxRetain", &context, device)) return noted(status);
  return emulated("cuCtxSetCurrent", context);
}

// Like the real runtime, it gives a thread that has no context the first device's.
void need_context() {
  void* context = nullptr;
  emulated("cuCtxGetCurrent", &context);
  if (!context) use_device(0);
}

template <class... Arguments>
int forward(const char* name, Arguments... arguments) {
  need_context();
  return noted(emulated(name, arguments...));
}

int work(void* stream, const char* kind, const std::string& name, size_t bytes = 0) {
  need_context();
  return noted(log_work(stream, kind, name, bytes));
}

// Written only while the provider's library loads.
std::map<const void*, const char*>& kernel_names() {
  static auto* names = new std::map<const void*, const char*>;
  return *names;
}

int launch(const void* kernel, Dim3 grid, void* stream) {
  constexpr int kInvalidConfiguration = 9;
  if (!grid.x || !grid.y || !grid.z) return noted(kInvalidConfiguration);
  const auto found = kernel_names().find(kernel);
  return work(stream, "provider", found == kernel_names().end() ? "unknown" : found->second);
}

// Where cudaDeviceProp keeps the fields that moved in CUDA 13.
struct Layout {
  size_t multiprocessors, l2_bytes, resident_threads, shared_bytes, opt_in_shared_bytes;
};

int get_properties(char* properties, int device, const Layout& layout) {
  constexpr size_t kBytes = 1000, kTotalMemory = 288;
  // The driver's attribute for each offset. A size_t field is little-endian, so its first half holds the value.
  const std::map<size_t, int> attributes{{296, 8},
                                         {304, 12},
                                         {308, 10},
                                         {320, 1},
                                         {324, 2},
                                         {328, 3},
                                         {332, 4},
                                         {336, 5},
                                         {340, 6},
                                         {344, 7},
                                         {360, 75},
                                         {364, 76},
                                         {layout.multiprocessors, 16},
                                         {layout.l2_bytes, 38},
                                         {layout.resident_threads, 39},
                                         {layout.shared_bytes, 81},
                                         {layout.opt_in_shared_bytes, 97}};
  std::memset(properties, 0, kBytes);
  for (const auto& [offset, attribute] : attributes)
    forward("cuDeviceGetAttribute", properties + offset, attribute, device);
  forward("cuDeviceTotalMem", properties + kTotalMemory, device);
  return forward("cuDeviceGetName", properties, 256, device);
}

struct Handle {
  void* stream = nullptr;
};

}  // namespace

extern "C" {

int cudaGetLastError() {
  const int status = last_error;
  last_error = 0;
  return status;
}
int cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(int status) {
  const char* text = nullptr;
  emulated("cuGetErrorString", status, &text);
  return text ? text : "unknown";
}
const char* cudaGetErrorName(int status) { return cudaGetErrorString(status); }

int cudaDriverGetVersion(int* version) { return driver_version(version); }
int cudaRuntimeGetVersion(int* version) { return driver_version(version); }
int cudaSetDevice(int device) { return use_device(device); }
int cudaGetDevice(int* device) { return forward("cuCtxGetDevice", device, nullptr); }
int cudaGetDeviceCount(int* count) { return forward("cuDeviceGetCount", count); }
int cudaGetDeviceProperties(char* fields, int device) {
  return get_properties(fields, device, {384, 596, 604, 624, 672});
}
// This is its name in CUDA 12.
int cudaGetDeviceProperties_v2(char* fields, int device) {
  return get_properties(fields, device, {388, 616, 624, 640, 696});
}
int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return forward("cuDeviceGetAttribute", value, attribute, device);
}
int cudaDeviceSynchronize() {
  log_call("wait", __func__);
  return forward("cuCtxSynchronize", nullptr);
}

int cudaMemGetInfo(size_t* available, size_t* total) { return forward("cuMemGetInfo", available, total); }
int cudaMalloc(uint64_t* address, size_t bytes) {
  need_context();
  return noted(allocate(address, bytes));
}
int cudaFree(uint64_t address) { return forward("cuMemFree", address); }
int cudaMallocHost(void** address, size_t bytes) { return posix_memalign(address, 4096, bytes); }
int cudaHostAlloc(void** address, size_t bytes, unsigned) { return cudaMallocHost(address, bytes); }
int cudaFreeHost(void* address) {
  std::free(address);
  return 0;
}

int cudaMemcpyAsync(void* target, const void* source, size_t bytes, int direction, void* stream) {
  constexpr const char* kKinds[] = {"upload", "download", "copy"};
  constexpr const char* kFunctions[] = {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"};
  constexpr int kInvalidDirection = 21;
  if (direction < 1 || direction > 3) return noted(kInvalidDirection);
  if (const int status = work(stream, kKinds[direction - 1], __func__, bytes)) return status;
  return forward(kFunctions[direction - 1], target, source, bytes, stream);
}
int cudaMemcpy(void* target, const void* source, size_t bytes, int direction) {
  return cudaMemcpyAsync(target, source, bytes, direction, nullptr);
}
int cudaMemcpy2DAsync(void*, size_t, const void*, size_t, size_t width, size_t height, int, void* stream) {
  return work(stream, "copy", __func__, width * height);
}
int cudaMemsetAsync(void* target, int value, size_t bytes, void* stream) {
  if (const int status = work(stream, "fill", __func__, bytes)) return status;
  return forward("cuMemsetD8Async", target, value, bytes, stream);
}
int cudaMemset(void* target, int value, size_t bytes) { return cudaMemsetAsync(target, value, bytes, nullptr); }

int cudaStreamCreateWithFlags(void** stream, unsigned flags) { return forward("cuStreamCreate", stream, flags); }
int cudaStreamCreateWithPriority(void** stream, unsigned flags, int) {
  return forward("cuStreamCreate", stream, flags);
}
int cudaStreamCreate(void** stream) { return forward("cuStreamCreate", stream, 0u); }
int cudaStreamDestroy(void* stream) { return forward("cuStreamDestroy", stream); }
int cudaStreamQuery(void* stream) { return forward("cuStreamQuery", stream); }
int cudaStreamSynchronize(void* stream) {
  log_call("wait", __func__);
  return forward("cuStreamSynchronize", stream);
}
int cudaStreamWaitEvent(void* stream, void* event, unsigned flags) {
  return forward("cuStreamWaitEvent", stream, event, flags);
}
int cudaLaunchHostFunc(void* stream, void (*function)(void*), void* data) {
  if (const int status = work(stream, "callback", __func__)) return status;
  return forward("cuLaunchHostFunc", stream, function, data);
}

int cudaEventCreateWithFlags(void** event, unsigned flags) { return forward("cuEventCreate", event, flags); }
int cudaEventCreate(void** event) { return forward("cuEventCreate", event, 0u); }
int cudaEventDestroy(void* event) { return forward("cuEventDestroy", event); }
int cudaEventRecord(void* event, void* stream) { return forward("cuEventRecord", event, stream); }
int cudaEventQuery(void* event) { return forward("cuEventQuery", event); }
int cudaEventSynchronize(void* event) {
  log_call("wait", __func__);
  return forward("cuEventSynchronize", event);
}

int cudaStreamIsCapturing(void* stream, int* status) { return forward("cuStreamIsCapturing", stream, status); }
int cudaStreamBeginCapture(void* stream, int mode) { return forward("cuStreamBeginCapture", stream, mode); }
int cudaStreamEndCapture(void* stream, void** graph) { return forward("cuStreamEndCapture", stream, graph); }
int cudaGraphInstantiate(void** executable, void* graph, uint64_t flags) {
  return forward("cuGraphInstantiateWithFlags", executable, graph, flags);
}
int cudaGraphLaunch(void* executable, void* stream) {
  need_context();
  return noted(launch_graph(executable, stream));
}
int cudaGraphDestroy(void* graph) { return forward("cuGraphDestroy", graph); }
int cudaGraphExecDestroy(void* executable) { return forward("cuGraphExecDestroy", executable); }

// What nvcc's code calls to register a kernel, and for `kernel<<<...>>>(...)`.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) { kernel_names()[kernel] = name; }
int __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, void* stream) {
  configured = {grid, block, shared_bytes, stream};
  return 0;
}
int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, void** stream) {
  *grid = configured.grid;
  *block = configured.block;
  *shared_bytes = configured.shared_bytes;
  *stream = configured.stream;
  return 0;
}
int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return 0;
}
int __cudaLaunchKernel(const void* kernel, Dim3 grid, Dim3, void**, size_t, void* stream) {
  return launch(kernel, grid, stream);
}
int cudaLaunchKernel(const void* kernel, Dim3 grid, Dim3, void**, size_t, void* stream) {
  return launch(kernel, grid, stream);
}
int cudaLaunchKernelExC(const LaunchConfig* config, const void* kernel) {
  return launch(kernel, config->grid, config->stream);
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  *blocks = 2;
  return 0;
}

int cublasCreate_v2(Handle** handle) {
  *handle = new Handle;
  return 0;
}
int cublasSetStream_v2(Handle* handle, void* stream) {
  handle->stream = stream;
  return 0;
}
int cublasLtCreate(Handle** handle) { return cublasCreate_v2(handle); }
int cudnnCreate(Handle** handle) { return cublasCreate_v2(handle); }
int cudnnSetStream(Handle* handle, void* stream) { return cublasSetStream_v2(handle, stream); }

// The generated stubs of every other function call these.
int null_device_compute(const char* name, Handle* handle) { return work(handle->stream, "library", name); }
int null_device_ignore(const char* name) {
  log_call("ignored", name);
  return 0;
}
}

}  // namespace null_device
