#pragma once

#include "cpu/executor.h"
#include "cpu/views.h"

namespace kvplug::cpu {

// Stores token t at slots[t], unless that is negative.
void write_cache(const Executor& executor, const TokenRows& source, const Cache& cache, const int32_t* slots,
                 int64_t tokens);

// Does that for the tokens [first, end), on this thread.
void write_tokens(const Kernels& kernels, const TokenRows& source, const Cache& cache, const int32_t* slots,
                  int64_t tokens, int64_t first, int64_t end);

}  // namespace kvplug::cpu
