// Compiled once for each instruction set, which KVPLUG_ISA names.
#include "cpu/kernels.h"

#include "cpu/simd/decode.h"
#include "cpu/simd/peak.h"
#include "cpu/simd/prefill.h"

#define KVPLUG_TABLE_OF(isa, ...) extern const Kernels isa##_kernels = {#isa, __VA_ARGS__}
#define KVPLUG_TABLE(isa, ...) KVPLUG_TABLE_OF(isa, __VA_ARGS__)

namespace kvplug::cpu {

KVPLUG_TABLE(KVPLUG_ISA, {decode::scratch_floats, decode::run}, {prefill::scratch_floats, prefill::run}, widen, narrow,
             multiply_add);

}  // namespace kvplug::cpu
