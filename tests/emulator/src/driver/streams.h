// Streams, whose work runs at once unless it is being captured into a graph.
#pragma once

#include <functional>

#include "driver/contexts.h"

namespace emulator {

struct Stream;
using Work = std::function<void()>;

// The work must own its arguments: a graph runs it later, and many times.
void submit(Stream* stream, Work work);

// The context that work on this stream runs in.
Context& context_of(Stream* stream);

// These fail, and invalidate the captures in the way, if the caller's operation is illegal while they are open.
void forbid_waiting_for_captures(const Context& context);
void forbid_during_capture(const char* operation);

}  // namespace emulator
