"""The kernels keep everything in registers."""

import re
from itertools import product

import pytest

from kvplug.cuda.compiler import compile_kernel
from kvplug.cuda.device import ARCHITECTURES, Device
from kvplug.cuda.plans import reachable_kernels
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8

TYPES = [(dtype, cache) for dtype in (FLOAT16, BFLOAT16) for cache in (dtype, INT8, FLOAT8)]
SIZES = [64, 80, 96, 128, 256]

# Each architecture with the size that needs the most registers, and the other sizes once.
SAMPLE = [*zip(ARCHITECTURES, TYPES, [128] * 6, strict=True), (90, (FLOAT32, FLOAT32), 128)]
SAMPLE += [(86, TYPES[0], 256), (90, TYPES[3], 96), (80, TYPES[3], 64)]
REST = [variant for variant in product(ARCHITECTURES, TYPES, SIZES) if variant not in SAMPLE]
VARIANTS = [*SAMPLE, *(pytest.param(*variant, marks=pytest.mark.exhaustive) for variant in REST)]


@pytest.mark.parametrize("architecture, types, size", VARIANTS, ids=str)
def test_no_spills_and_no_warnings(architecture, types, size):
    for kernel in reachable_kernels(*types, (size, size), Device(architecture)):
        log = compile_kernel(kernel).log
        assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log) == ["0"] * 3, f"{kernel}\n{log}"
        assert "warning" not in log
