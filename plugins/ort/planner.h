// The planner callback: plans come from py_plugins/kvplug/ort/planner_callback.py. They are cached, because a call into
// Python can wait milliseconds for the GIL.
#pragma once

#include <atomic>

#include "ort/call.h"
#include "ort/plan.h"

namespace kvplug::ort {

// The request is JSON. Before it returns, the planner calls `reply` with an encoded plan or an error message.
using Reply = void (*)(void* caller, bool planned, const char* bytes, size_t count);
using Planner = void (*)(const char* request, Reply reply, void* caller);

inline std::atomic<Planner> planner{nullptr};

// Returns the installed callback, or throws if there is none.
Planner require_planner();

// Returns the part of a request that never changes for a node: its op, version and attributes.
std::string describe(const OpSchema& schema, const Attributes& attributes);

// Returns the plan for a call in the current context, whose id is `context`. Nodes with the same description share
// plans.
std::shared_ptr<const Plan> find_plan(const std::string& description, const Call& call, uint64_t context);

// For KVPLUG_CUDA_CHECK: calls the planner every time, which also checks the index values.
std::shared_ptr<const Plan> checked_plan(const std::string& description, const Call& call, void* stream);

}  // namespace kvplug::ort
