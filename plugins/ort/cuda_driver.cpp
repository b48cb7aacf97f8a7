#include "ort/cuda_driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace kvplug::cuda {
namespace {

constexpr int kVersion = 12000;  // whose signatures these are
constexpr int kProgrammaticStreamSerialization = 6;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;
};

void* find(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("There is no NVIDIA driver here: libcuda.so.1 could not be loaded.");
  using LookUp = int (*)(const char*, void**, int, uint64_t, int*);
  const auto look_up = reinterpret_cast<LookUp>(dlsym(library, "cuGetProcAddress_v2"));
  void* function = nullptr;
  if (!look_up || look_up(name, &function, kVersion, 0, nullptr) || !function) {
    throw std::runtime_error(std::string("The NVIDIA driver has no ") + name + ". Install a newer one.");
  }
  return function;
}

std::string explain(const char* explainer, int status) {
  const char* words = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(find(explainer))(status, &words);
  return words ? words : "error " + std::to_string(status);
}

template <class... Arguments>
struct Function {
  const char* name;
  int (*unchecked)(Arguments...) = reinterpret_cast<int (*)(Arguments...)>(find(name));

  void operator()(Arguments... arguments) const {
    if (const int status = unchecked(arguments...)) {
      throw std::runtime_error(std::string(name) + " failed with " + explain("cuGetErrorName", status) + ": " +
                               explain("cuGetErrorString", status) + ".");
    }
  }
};

struct Driver {
  Function<void*, void**> stream_context{"cuStreamGetCtx"};
  Function<void*, uint64_t*> context_id{"cuCtxGetId"};
  Function<void*> push_context{"cuCtxPushCurrent"};
  Function<void**> pop_context{"cuCtxPopCurrent"};
  Function<uint64_t, uint64_t, size_t, void*> copy{"cuMemcpyDtoDAsync"};
  Function<const LaunchConfig*, void*, void**, void**> launch{"cuLaunchKernelEx"};
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

}  // namespace

void launch(const Launch& launch, void* params, void* stream) {
  const LaunchAttribute programmatic{kProgrammaticStreamSerialization, {1}};
  const LaunchConfig config{.grid = {launch.grid_x, launch.grid_y, 1},
                            .block = {launch.threads, 1, 1},
                            .shared_bytes = launch.shared_bytes,
                            .stream = stream,
                            .attributes = &programmatic,
                            .attribute_count = launch.programmatic_launch};
  driver().launch(&config, launch.function, &params, nullptr);
}

void copy(uint64_t target, uint64_t source, size_t bytes, void* stream) {
  driver().copy(target, source, bytes, stream);
}

StreamContext::StreamContext(void* stream) {
  void* context;
  driver().stream_context(stream, &context);
  driver().context_id(context, &id_);
  driver().push_context(context);
}

StreamContext::~StreamContext() {
  void* context;
  driver().pop_context.unchecked(&context);
}

}  // namespace kvplug::cuda
