// Compiled once for each instruction set, which KVPLUG_ISA names.
#include "cpu/kernels.h"

#include "cpu/recurrent/simd/kernels.h"
#include "cpu/simd/decode.h"
#include "cpu/simd/peak.h"
#include "cpu/simd/prefill.h"
#include "cpu/simd/rows.h"

#define KVPLUG_NAME_OF(isa) isa##_kernels
#define KVPLUG_NAME(isa) KVPLUG_NAME_OF(isa)

namespace kvplug::cpu {

// dispatch.cpp names a copy, and completes it for the extensions that the CPU has.
extern const Kernels KVPLUG_NAME(KVPLUG_ISA) = {
    .name = nullptr,
#if defined(KVPLUG_WIDE)
    .has_bf16_dot = true,
    .has_short_dot = true,
    .has_spare_adders = true,
#else
    .has_bf16_dot = false,
    .has_short_dot = false,
    .has_spare_adders = false,
#endif
    .decode = {decode::scratch_floats, decode::run},
    .prefill = {prefill::scratch_floats, prefill::run},
    .upcast = upcast,
    .downcast = downcast,
    .weighted_sum = weighted_sum,
    .multiply_add = multiply_add,
    .recurrent = recurrent::kKernels,
    .matmul = nullptr,
};

}  // namespace kvplug::cpu
