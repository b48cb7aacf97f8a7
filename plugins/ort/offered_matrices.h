// The matrices that Python offers to the session that this thread is loading. A node names them by number, so a model
// holds no address, and a number that is not on offer is an error.
#pragma once

#include <span>

#include "cpu/matmul/matrix.h"

namespace kvplug::ort {

inline thread_local std::span<const cpu::matmul::Source> offered_matrices;

}  // namespace kvplug::ort
