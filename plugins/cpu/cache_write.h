#pragma once

#include "cpu/executor.h"
#include "cpu/views.h"

namespace kvplug::cpu {

// Stores token t at slots[t], unless that is negative.
void write_cache(const Executor& executor, const TokenRows& source, const Cache& cache, const int32_t* slots,
                 int64_t tokens);

}  // namespace kvplug::cpu
