// Asking py_plugins/kvplug/ort/planner_callback.py for plans, and keeping them: a call into Python can wait milliseconds for
// the GIL.
#pragma once

#include <atomic>

#include "ort/call.h"
#include "ort/plan.h"

namespace kvplug::ort {

// The question is JSON. Before it returns, the planner calls `reply` with an encoded plan, or with why there is none.
using Reply = void (*)(void* asker, bool planned, const char* bytes, size_t count);
using Planner = void (*)(const char* question, Reply reply, void* asker);

inline std::atomic<Planner> planner{nullptr};

Planner require_planner();

// The part of a question that a node never changes.
std::string describe(const OpSchema& schema, const Attributes& attributes);

// For the current context, which has this id. Nodes with one description share their plans.
std::shared_ptr<const Plan> find_plan(const std::string& description, const Call& call, uint64_t context);

// The checking mode: the planner is asked every time, and looks at the index values too.
std::shared_ptr<const Plan> checked_plan(const std::string& description, const Call& call, void* stream);

}  // namespace kvplug::ort
