#pragma once

#include <atomic>

#include "ort/errors.h"

namespace kvplug::ort {

// How often a cache could not be updated in place, in runs made by this thread.
inline thread_local uint32_t cache_copies = 0;

inline void note_cache_copy(const KernelContext* context) {
  ++cache_copies;
  static std::atomic<bool> warned{false};  // for the process: every layer of a model has the same fault
  if (warned.exchange(true)) return;
  const Logger* logger;
  expect(KernelContext_GetLogger(context, &logger));
  expect(Logger_LogMessage(logger, kWarning,
                           "ReshapeAndCache copies the whole cache on every run. To update it in place, use I/O "
                           "binding, and bind each cache's output to the buffer of its input.",
                           "kvplug", 0, ""));
}

}  // namespace kvplug::ort
