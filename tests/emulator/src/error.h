// How a failure travels from where it is found to the driver's return code.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <type_traits>

namespace emulator {

// CUresult's names, less CUDA_ERROR_, and its values.
#define EMULATOR_STATUSES(X)             \
  X(SUCCESS, 0)                          \
  X(INVALID_VALUE, 1)                    \
  X(OUT_OF_MEMORY, 2)                    \
  X(NOT_INITIALIZED, 3)                  \
  X(INVALID_DEVICE, 101)                 \
  X(INVALID_IMAGE, 200)                  \
  X(INVALID_CONTEXT, 201)                \
  X(NO_BINARY_FOR_GPU, 209)              \
  X(INVALID_PTX, 218)                    \
  X(INVALID_HANDLE, 400)                 \
  X(ILLEGAL_STATE, 401)                  \
  X(NOT_FOUND, 500)                      \
  X(ILLEGAL_ADDRESS, 700)                \
  X(CONTEXT_IS_DESTROYED, 709)           \
  X(HOST_MEMORY_ALREADY_REGISTERED, 712) \
  X(HOST_MEMORY_NOT_REGISTERED, 713)     \
  X(MISALIGNED_ADDRESS, 716)             \
  X(LAUNCH_FAILED, 719)                  \
  X(NOT_SUPPORTED, 801)                  \
  X(STREAM_CAPTURE_UNSUPPORTED, 900)     \
  X(STREAM_CAPTURE_INVALIDATED, 901)     \
  X(STREAM_CAPTURE_UNMATCHED, 903)       \
  X(STREAM_CAPTURE_ISOLATION, 905)       \
  X(STREAM_CAPTURE_IMPLICIT, 906)        \
  X(CAPTURED_EVENT, 907)                 \
  X(UNKNOWN, 999)

enum Status {
#define X(name, value) name = value,
  EMULATOR_STATUSES(X)
#undef X
};

struct Error {
  Status status;
  std::string message;
};

template <class Part>
void append(std::string& text, const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    text += std::to_string(part);
  } else {
    text += part;
  }
}

template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

inline std::string hex(uint64_t value) {
  char text[24];
  std::snprintf(text, sizeof text, "0x%llx", static_cast<unsigned long long>(value));
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Status status, const Parts&... parts) {
  throw Error{status, concat(parts...)};
}

}  // namespace emulator
