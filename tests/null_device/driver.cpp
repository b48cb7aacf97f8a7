// The null device's libcuda: the emulator's, with a log of launches, copies and waits.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>

#include "device.h"

namespace null_device {
namespace {

constexpr int kVersion = 13000;

struct State {
  std::mutex lock;
  std::string log;
  std::set<std::string> lines;  // a graph keeps pointers to these
  std::map<void*, std::string> kernel_names;
  bool runs_kernels = true;
};

// It is never destroyed, since finalisers still call the driver at exit.
State& state() {
  static auto* kept = new State;
  return *kept;
}

thread_local bool replaying = false;

void* emulator_export(const char* name) {
  static void* const library = dlopen(std::getenv("NULL_DEVICE_EMULATOR"), RTLD_NOW);
  if (void* function = dlsym(library, name)) return function;
  std::fprintf(stderr, "The emulator's library has no %s. Remove build/emulator, so that it is built again.\n", name);
  std::abort();
}

int look_up(const char* name, void** function, int version, uint64_t flags, int* result) {
  static const auto own = reinterpret_cast<decltype(&look_up)>(emulator_export("cuGetProcAddress_v2"));
  return own(name, function, version, flags, result);
}

const std::string& line(void* stream, const char* kind, const std::string& name, size_t bytes) {
  const std::lock_guard guard(state().lock);
  const std::string numbers = std::to_string(bytes) + '\t' + std::to_string(reinterpret_cast<uintptr_t>(stream));
  return *state().lines.insert(kind + ('\t' + name) + '\t' + numbers).first;
}

void append(const std::string* line) {
  const std::lock_guard guard(state().lock);
  state().log += *line + (replaying ? "\t1\n" : "\t0\n");
}

int get_function(void** function, void* module, const char* name) {
  const int status = emulated("cuModuleGetFunction", function, module, name);
  const std::lock_guard guard(state().lock);
  if (!status) state().kernel_names[*function] = name;
  return status;
}

struct LaunchConfig {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  const void* attributes = nullptr;
  uint32_t attribute_count = 0;
};

int launch_with_attributes(const LaunchConfig* config, void* function, void** arguments, void** extra) {
  std::unique_lock guard(state().lock);
  const std::string name = state().kernel_names[function];
  guard.unlock();
  if (const int status = log_work(config->stream, "kvplug", name)) return status;
  return state().runs_kernels ? emulated("cuLaunchKernelEx", config, function, arguments, extra) : 0;
}

int launch(void* function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z, uint32_t block_x, uint32_t block_y,
           uint32_t block_z, uint32_t shared_bytes, void* stream, void** arguments, void** extra) {
  const LaunchConfig config{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  return launch_with_attributes(&config, function, arguments, extra);
}

// A driver function that takes a target, a source or value, and a count.
struct Transfer {
  const char *name, *kind;
  size_t element_bytes = 1;
};
constexpr Transfer kUpload{"cuMemcpyHtoD", "upload"}, kDownload{"cuMemcpyDtoH", "download"};
constexpr Transfer kCopy{"cuMemcpyDtoD", "copy"};
constexpr Transfer kFill8{"cuMemsetD8", "fill"}, kFill16{"cuMemsetD16", "fill", 2}, kFill32{"cuMemsetD32", "fill", 4};

template <const Transfer& kTransfer>
int transfer_in_order(uint64_t target, uint64_t source, size_t count, void* stream) {
  const std::string name = std::string(kTransfer.name) + "Async";
  if (const int status = log_work(stream, kTransfer.kind, name, count * kTransfer.element_bytes)) return status;
  return emulated(name.c_str(), target, source, count, stream);
}

template <const Transfer& kTransfer>
int transfer_now(uint64_t target, uint64_t source, size_t count) {
  log_call(kTransfer.kind, kTransfer.name, count * kTransfer.element_bytes);
  return emulated(kTransfer.name, target, source, count);
}

int synchronize_stream(void* stream) {
  log_call("wait", "cuStreamSynchronize");
  return emulated("cuStreamSynchronize", stream);
}

template <class Function>
void* address_of(Function* function) {
  return reinterpret_cast<void*>(function);
}

template <const Transfer&... kTransfers>
std::map<std::string, void*> transfers() {
  return {{kTransfers.name, address_of(transfer_now<kTransfers>)}...,
          {std::string(kTransfers.name) + "Async", address_of(transfer_in_order<kTransfers>)}...};
}

std::map<std::string, void*> replacements() {
  std::map<std::string, void*> functions{
      {"cuDriverGetVersion", address_of(driver_version)},       {"cuMemAlloc", address_of(allocate)},
      {"cuModuleGetFunction", address_of(get_function)},        {"cuLaunchKernel", address_of(launch)},
      {"cuLaunchKernelEx", address_of(launch_with_attributes)}, {"cuGraphLaunch", address_of(launch_graph)},
      {"cuStreamSynchronize", address_of(synchronize_stream)}};
  functions.merge(transfers<kUpload, kDownload, kCopy, kFill8, kFill16, kFill32>());
  return functions;
}

}  // namespace

void* emulator_function(const char* name) {
  void* function;
  look_up(name, &function, kVersion, 0, nullptr);
  return function;
}

void log_call(const char* kind, const std::string& name, size_t bytes) { append(&line(nullptr, kind, name, bytes)); }

int log_work(void* stream, const char* kind, const std::string& name, size_t bytes) {
  return emulated("emulatorLaunchAsKernel", stream, append, &line(stream, kind, name, bytes));
}

int driver_version(int* version) {
  const char* given = std::getenv("NULL_DEVICE_DRIVER");
  *version = given ? std::atoi(given) : kVersion;
  return 0;
}

// The provider's kernels write nothing, so the emulator must not mind when ours read their results.
int allocate(uint64_t* address, size_t bytes) {
  log_call("allocation", "cuMemAlloc", bytes);
  const int status = emulated("cuMemAlloc", address, bytes);
  if (!status) reinterpret_cast<void (*)(uint64_t)>(emulator_export("emulator_assume_written"))(*address);
  return status;
}

int launch_graph(void* graph, void* stream) {
  if (const int status = log_work(stream, "graph", "cuGraphLaunch")) return status;
  replaying = true;
  const int status = emulated("cuGraphLaunch", graph, stream);
  replaying = false;
  return status;
}

extern "C" {

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* result) {
  static const auto* replaced = new auto(replacements());
  const int status = look_up(name, function, version, flags, result);
  if (replaced->contains(name)) *function = replaced->at(name);
  return status;
}

int cuGetExportTable(const void** table, const void* id) { return emulated("cuGetExportTable", table, id); }

// The provider links to these by name.
int cuInit(unsigned flags) { return emulated("cuInit", flags); }
int cuDeviceGet(int* device, int ordinal) { return emulated("cuDeviceGet", device, ordinal); }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return emulated("cuDeviceTotalMem", bytes, device); }
int cuMemGetInfo_v2(size_t* available, size_t* total) { return emulated("cuMemGetInfo", available, total); }
int cuCtxGetCurrent(void** context) { return emulated("cuCtxGetCurrent", context); }
int cuCtxSetCurrent(void* context) { return emulated("cuCtxSetCurrent", context); }
int cuCtxPushCurrent_v2(void* context) { return emulated("cuCtxPushCurrent", context); }
int cuCtxPopCurrent_v2(void** context) { return emulated("cuCtxPopCurrent", context); }
int cuDevicePrimaryCtxRetain(void** context, int device) {
  return emulated("cuDevicePrimaryCtxRetain", context, device);
}
int cuDevicePrimaryCtxRelease_v2(int device) { return emulated("cuDevicePrimaryCtxRelease", device); }

// Returns a line for each event since the last call.
const char* null_device_take_log() {
  thread_local std::string taken;
  const std::lock_guard guard(state().lock);
  taken = std::move(state().log);
  state().log.clear();
  return taken.c_str();
}

void null_device_run_kernels(bool enabled) { state().runs_kernels = enabled; }
}

}  // namespace null_device
