// What the library exports: the driver's look-up function, and the controls for tests.
#include "driver/api.h"

#include <mutex>

#include "machine/global_memory.h"
#include "machine/launch.h"

namespace emulator {
namespace {

constexpr int kDriverVersion = 13000;

std::recursive_mutex lock;  // a host function in Python may collect an object that frees device memory
bool initialised = false;
thread_local std::map<int, std::string> diagnoses;  // of the latest failure with each status

void init(unsigned) { initialised = true; }
void get_version(int* version) { *version = kDriverVersion; }

void get_error_name(int status, const char** name) {
  switch (status) {
#define X(label, value)                                    \
  case value:                                              \
    *name = value ? "CUDA_ERROR_" #label : "CUDA_SUCCESS"; \
    return;
    EMULATOR_STATUSES(X)
#undef X
  }
  *name = nullptr;
  fail(INVALID_VALUE, "the emulator never returns status ", status);
}

void get_error_string(int status, const char** text) {
  get_error_name(status, text);
  if (diagnoses.contains(status)) *text = diagnoses[status].c_str();
}

void unsupported() { fail(NOT_SUPPORTED, "the emulator lacks this driver function"); }

EntryPoints own_entry_points() {
  return {{"cuInit", entry<init, false>()},
          {"cuDriverGetVersion", entry<get_version, false>()},
          {"cuGetErrorName", entry<get_error_name, false>()},
          {"cuGetErrorString", entry<get_error_string, false>()}};
}

void* find_entry_point(std::string_view name, int version) {
  EntryPoint best{name, entry<unsupported, false>(), -1};
  for (auto family : {own_entry_points, context_entry_points, device_entry_points, memory_entry_points,
                      module_entry_points, stream_entry_points}) {
    for (const EntryPoint& point : family()) {
      if (point.name == name && point.since <= version && point.since > best.since) best = point;
    }
  }
  return best.function;
}

}  // namespace

Status guarded(const std::function<void()>& call, bool needs_init) {
  const std::lock_guard guard(lock);
  Error error;
  try {
    if (needs_init && !initialised) fail(NOT_INITIALIZED, "cuInit has not been called");
    call();
    return SUCCESS;
  } catch (const Error& thrown) {
    error = thrown;
  } catch (const std::bad_alloc&) {
    error = {OUT_OF_MEMORY, "the host is out of memory"};
  } catch (const std::exception& thrown) {
    error = {UNKNOWN, thrown.what()};
  }
  diagnoses[error.status] = error.message;
  return error.status;
}

#pragma GCC visibility push(default)
extern "C" {

Status cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t, int* search_result) {
  *function = find_entry_point(name, version);
  if (search_result) *search_result = 0;
  return SUCCESS;
}

Status cuGetExportTable(const void**, const void*) { return NOT_SUPPORTED; }

void emulator_shuffle(bool enabled, uint64_t seed) {
  const std::lock_guard guard(lock);
  controls().shuffle_seed = enabled ? std::optional(seed) : std::nullopt;
}

// Makes an allocation count as written, for memory that kernels outside the emulator are meant to fill. It holds zeros.
void emulator_assume_written(uint64_t address) {
  const std::lock_guard guard(lock);
  if (Allocation* allocation = global_memory().find_live(address)) allocation->initialised = nullptr;
}

// Returns what to pass to emulator_close_profile.
size_t emulator_open_profile() {
  const std::lock_guard guard(lock);
  ++controls().open_profiles;
  return controls().profiles.size();
}

// A line of JSON for each launch since the profile was opened.
const char* emulator_close_profile(size_t first) {
  const std::lock_guard guard(lock);
  thread_local std::string lines;
  lines.clear();
  std::vector<std::string>& profiles = controls().profiles;
  for (size_t index = first; index < profiles.size(); ++index) lines += profiles[index] + '\n';
  if (--controls().open_profiles == 0) profiles.clear();
  return lines.c_str();
}
}
#pragma GCC visibility pop

}  // namespace emulator
