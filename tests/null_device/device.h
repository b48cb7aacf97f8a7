// What the null device's driver and runtime share: the emulator behind them, and the log of their work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace null_device {

void* emulator_function(const char* name);

// Calls a driver function of the emulator.
template <class... Arguments>
int emulated(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(emulator_function(name))(arguments...);
}

// Logs a call that the host makes.
void log_call(const char* kind, const std::string& name, size_t bytes = 0);

// Logs work when the stream reaches it: at once, or at each replay if the stream is being captured.
int log_work(void* stream, const char* kind, const std::string& name, size_t bytes = 0);

int driver_version(int* version);
int allocate(uint64_t* address, size_t bytes);
int launch_graph(void* graph, void* stream);

}  // namespace null_device
