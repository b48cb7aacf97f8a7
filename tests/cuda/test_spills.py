"""The tuned kernels keep everything in registers.

Each architecture gets the shape that needs the most registers, and one more in turn. KVPLUG_TEST_ALL_VARIANTS=1 crosses
every architecture, type and size.
"""

import os
import re
from itertools import product

import pytest

from kvplug.cuda.compiler import compile_kernel
from kvplug.cuda.device import ARCHITECTURES, Device
from kvplug.cuda.plans import reachable_kernels
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8

TYPES = [(dtype, cache) for dtype in (FLOAT16, BFLOAT16) for cache in (dtype, INT8, FLOAT8)]
SIZES = [64, 80, 96, 128, 256]

if os.environ.get("KVPLUG_TEST_ALL_VARIANTS") == "1":
    VARIANTS = list(product(ARCHITECTURES, TYPES, SIZES))
else:
    VARIANTS = [*zip(ARCHITECTURES, TYPES, [128] * 6, strict=True)]
    VARIANTS += zip(ARCHITECTURES, TYPES[::-1], [256, 64, 80, 96, 256, 96], strict=True)
VARIANTS.append((90, (FLOAT32, FLOAT32), 128))


@pytest.mark.parametrize("architecture, types, size", VARIANTS, ids=str)
def test_no_spills_and_no_warnings(architecture, types, size):
    for kernel in reachable_kernels(*types, (size, size), Device(architecture)):
        log = compile_kernel(kernel).log
        assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log) == ["0"] * 3, f"{kernel}\n{log}"
        assert "warning" not in log
