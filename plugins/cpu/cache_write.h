#pragma once

#include "cpu/runner.h"
#include "cpu/views.h"

namespace kvplug::cpu {

// Stores token t at slots[t], unless that is negative.
void write_cache(const Runner& runner, const TokenRows& source, const Cache& cache, const int32_t* slots,
                 int64_t tokens);

}  // namespace kvplug::cpu
