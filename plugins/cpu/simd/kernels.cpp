// Compiled once for each instruction set, which KVPLUG_ISA names.
#include "cpu/kernels.h"

#include "cpu/simd/decode.h"
#include "cpu/simd/peak.h"
#include "cpu/simd/prefill.h"
#include "cpu/simd/rows.h"

#define KVPLUG_TABLE_OF(isa, ...) extern const Kernels isa##_kernels = table(#isa, __VA_ARGS__)
#define KVPLUG_TABLE(isa, ...) KVPLUG_TABLE_OF(isa, __VA_ARGS__)

namespace kvplug::cpu {

static constexpr Kernels table(const char* name, bool has_bf16_dot) {
  return {
      .name = name,
      .has_bf16_dot = has_bf16_dot,
      .decode = {decode::scratch_floats, decode::run},
      .prefill = {prefill::scratch_floats, prefill::run},
      .upcast = upcast,
      .downcast = downcast,
      .weighted_sum = weighted_sum,
      .multiply_add = multiply_add,
  };
}

#if defined(KVPLUG_WIDE)
KVPLUG_TABLE(KVPLUG_ISA, true);
#else
KVPLUG_TABLE(KVPLUG_ISA, false);
#endif
#if defined(KVPLUG_AVX512)
KVPLUG_TABLE(avx512bf16, true);
#endif

}  // namespace kvplug::cpu
