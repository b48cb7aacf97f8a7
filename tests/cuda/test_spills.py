"""The kernels keep everything in registers, and leave room for the blocks that the plan counts on."""

import re
from itertools import product

import pytest

from kvplug.cuda.compiler import compile_kernel
from kvplug.cuda.device import ARCHITECTURES, Device
from kvplug.cuda.plans import kernels_up_to, layers, prepare_layer, reachable_kernels
from kvplug.cuda.plans.tiling import TILE_ROWS, choose_tiling
from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8
from kvplug.ops.fused.matrices import INT4
from support.recurrent_calls import linear_call, recurrent_calls
from support.weights import matmul_call, weight_calls

TYPES = [(dtype, cache) for dtype in (FLOAT16, BFLOAT16) for cache in (dtype, INT8, FLOAT8)]
PLAIN = FLOAT32, FLOAT32
SHAPES = [("XQAAttention", size, size) for size in (64, 80, 96, 128, 256)]
SHAPES += [
    ("MLAPrefill", 128, 128, 64, 576),
    ("MLAPrefill", 64, 64, 32, 288),
    ("MLADecode", 576, 512),
    ("MLADecode", 288, 256),
    ("XQAAttention", 512, 512),
]
VARIANTS = [Variant(op, *types, *sizes) for (op, *sizes), types in product(SHAPES, [*TYPES, PLAIN])]
VARIANTS += [Variant("MLAPrefill", FLOAT8, cache, 128, 128, 64, 576) for cache in (FLOAT8, INT8)]

# The shapes that need the most registers, with every architecture and pair of types once.
TIGHTEST = [SHAPES[3], SHAPES[5], SHAPES[7], SHAPES[5], SHAPES[3], SHAPES[4]]
SAMPLE = [
    (card, Variant(op, *types, *sizes))
    for card, types, (op, *sizes) in zip(ARCHITECTURES, TYPES, TIGHTEST, strict=True)
]
SAMPLE += [(90, Variant("MLAPrefill", *PLAIN, 128, 128, 64, 576))]


def assert_no_spills(kernels):
    for kernel in kernels:
        log = compile_kernel(kernel).log
        assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log) == ["0"] * 3, f"{kernel}\n{log}"
        assert "warning" not in log


@pytest.mark.parametrize("architecture, variant", SAMPLE, ids=str)
def test_the_highest_tiles_do_not_spill(architecture, variant):
    assert_no_spills([choose_tiling(variant, TILE_ROWS[-1], Device(architecture)).kernel])


def test_no_kernel_of_latent_decode_spills():
    assert_no_spills(reachable_kernels(Variant("MLADecode", BFLOAT16, BFLOAT16, 576, 512), Device(120)))


@pytest.mark.parametrize("architecture, variant", SAMPLE, ids=str)
def test_the_fused_layers_own_kernels_do_not_spill(architecture, variant):
    assert_no_spills([kernel(variant, Device(architecture)) for kernel in (prepare_layer.kernel, layers.weight_kernel)])


def test_two_blocks_of_latent_decode_fit_in_the_24_barriers_of_sm_120():
    tiling = choose_tiling(Variant("MLADecode", FLOAT16, FLOAT8, 576, 512), TILE_ROWS[0], Device(120))
    (barriers,) = re.findall(r"used (\d+) barriers", compile_kernel(tiling.kernel).log)
    assert tiling.resident_blocks == 2
    assert 2 * int(barriers) <= 24


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_kernel_spills(architecture):
    assert_no_spills({kernel for variant in VARIANTS for kernel in reachable_kernels(variant, Device(architecture))})


def test_the_tightest_matmuls_do_not_spill():
    assert_no_spills(kernels_up_to(*matmul_call(2048, BFLOAT16, 4096, [64, 64], [INT4, INT8]), Device(80)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture, dtype", list(zip(ARCHITECTURES, [FLOAT16, BFLOAT16, FLOAT32] * 2, strict=True)))
def test_no_kernel_of_stored_weights_spills(architecture, dtype):
    calls = weight_calls(2048, dtype)
    assert_no_spills({kernel for call in calls for kernel in kernels_up_to(*call, Device(architecture))})


def test_the_tightest_recurrent_kernels_do_not_spill():
    assert_no_spills(kernels_up_to(*linear_call(2048, 1, FLOAT32, sizes=(256, 128)), Device(90)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_recurrent_kernel_spills(architecture):
    calls = [call for dtype in (FLOAT16, BFLOAT16, FLOAT32) for call in recurrent_calls(2048, 1, dtype)]
    assert_no_spills({kernel for call in calls for kernel in kernels_up_to(*call, Device(architecture))})
