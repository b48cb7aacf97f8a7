// Streams, whose work runs at once unless it is being captured into a graph.
#pragma once

#include <functional>

#include "driver/contexts.h"

namespace emulator {

struct Stream;
using Work = std::function<void()>;

// What a graph tells of a piece of work. Anything but a copy or a host function passes for a kernel.
struct NodeKind {
  enum Type { kKernel, kCopy, kHostFunction = 3 } type = kKernel;
  bool from_host = false, to_host = false;
};

// The work must own its arguments: a graph runs it later, and many times.
void submit(Stream* stream, Work work, NodeKind kind = {});

// The context that work on this stream runs in.
Context& context_of(Stream* stream);

// These fail, and invalidate the captures in the way, if the caller's operation is illegal while they are open.
void forbid_waiting_for_captures(const Context& context);
void forbid_during_capture(const char* operation);

}  // namespace emulator
