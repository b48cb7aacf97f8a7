// Compiled once for each instruction set, which KVPLUG_ISA names.
#include "cpu/matmul/simd/activations.h"
#include "cpu/matmul/simd/tiles.h"

#define KVPLUG_NAME_OF(isa) isa##_kernels
#define KVPLUG_NAME(isa) KVPLUG_NAME_OF(isa)

namespace kvplug::cpu::matmul {

extern const Kernels KVPLUG_NAME(KVPLUG_ISA) = {
    .floats = {kFloatRows, sizeof(FloatBlock), prepare_floats, multiply_floats},
    .integers = {kIntegerRows, sizeof(QuantisedBlock), prepare_integers, multiply_integers},
    .gate = gate,
    .rotate = rotate,
    .read_column = read_column,
};

}  // namespace kvplug::cpu::matmul
