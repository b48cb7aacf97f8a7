// Each op's step from a checked call to the CPU code.
#pragma once

#include "cpu/runner.h"
#include "ort/call.h"

namespace kvplug::ort {

struct Host {
  cpu::Runner runner;
  std::function<void(const char* message)> warn_once;
};

// How often ReshapeAndCache could not work in place, in runs made by this thread.
inline thread_local uint32_t cache_copies = 0;

using Compute = void (*)(const Call&, const Host&);

void reshape_and_cache(const Call& call, const Host& host);
void xqa_attention(const Call& call, const Host& host);
void merge_attention(const Call& call, const Host& host);

}  // namespace kvplug::ort
