// Compiled once for each instruction set, which KVPLUG_ISA names.
#include "cpu/matmul/simd/activations.h"
#include "cpu/matmul/simd/tiles.h"

#define KVPLUG_NAME_OF(isa) isa##_kernels
#define KVPLUG_NAME(isa) KVPLUG_NAME_OF(isa)

namespace kvplug::cpu::matmul {
namespace {

constexpr Kernels kernels_with(void (*multiply_int4)(const Product&)) {
  return {
      .floats = {kFloatRows, sizeof(FloatBlock), prepare_floats, multiply_floats},
      .int8 = {kIntegerRows, sizeof(QuantisedBlock), prepare_integers<127>, multiply_integers},
      .int4 = {kIntegerRows, sizeof(QuantisedBlock), prepare_integers<120>, multiply_int4},
      .gate = gate,
      .rotate = rotate,
      .read_column = read_column,
  };
}

}  // namespace

extern const Kernels KVPLUG_NAME(KVPLUG_ISA) = kernels_with(multiply_integers);
#if defined(KVPLUG_WINOGRAD)
extern const Kernels winograd_kernels = kernels_with(multiply_integers_by_winograd);
#endif

}  // namespace kvplug::cpu::matmul
