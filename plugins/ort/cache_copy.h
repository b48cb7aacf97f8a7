#pragma once

#include <atomic>
#include <cstring>

#include "ort/call.h"
#include "ort/errors.h"

namespace kvplug::ort {

// How often a cache or a pool of states could not be updated in place, in runs made by this thread.
inline thread_local uint32_t cache_copies = 0;

inline void note_cache_copy(const Call& call) {
  ++cache_copies;
  static std::atomic<bool> warned{false};  // for the process: every layer of a model has the same fault
  if (warned.exchange(true)) return;
  const Logger* logger;
  expect(KernelContext_GetLogger(call.context(), &logger));
  const std::string message = call.op_name() +
                              " copies the whole cache on every run. To update it in place, use I/O binding, and bind "
                              "each cache's output to the buffer of its input.";
  expect(Logger_LogMessage(logger, kWarning, message.c_str(), "kvplug", 0, ""));
}

// Gives an output on the CPU the contents of the input that it updates.
inline void copy_unless_in_place(const Call& call, std::string_view input, void* output) {
  const Tensor& source = call.input(input);
  if (output == source.data || !source.bytes()) return;
  note_cache_copy(call);
  std::memmove(output, source.data, source.bytes());
}

}  // namespace kvplug::ort
