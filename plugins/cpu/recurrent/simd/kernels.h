// The recurrent kernels of the instruction set that cpu/simd/kernels.cpp is being compiled for.
#pragma once

#include "cpu/recurrent/simd/convolution.h"
#include "cpu/recurrent/simd/decode.h"
#include "cpu/recurrent/simd/prefill.h"

namespace kvplug::cpu::recurrent {
namespace {

constexpr Kernels kKernels = {
    .convolution_scratch_floats = convolution::scratch_floats,
    .convolve = convolution::run,
    .decode = {decode::scratch_floats, decode::run},
    .prefill = {prefill::scratch_floats, prefill::run},
};

}  // namespace
}  // namespace kvplug::cpu::recurrent
