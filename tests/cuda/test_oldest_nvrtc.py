"""The oldest NVRTC that the package allows."""

import pytest

from kvplug.cuda.compiler import sources
from support.device import finished, python
from support.packages import install_aside

COMPILE_FOR_HOPPER = """
import ctypes, pathlib, sys
for name in ("libnvrtc-builtins.so.13.0", "libnvrtc.so.13"):
    ctypes.CDLL(next(pathlib.Path(sys.argv[1]).rglob(name)), ctypes.RTLD_GLOBAL)
from kvplug.cuda.compiler import compile_kernel, compiler_version
from kvplug.cuda.device import Device
from kvplug.cuda.plans import kernels_up_to, layers, reachable_kernels, sample
from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import FLOAT16, FLOAT32
from support.recurrent_calls import conv_call, linear_call
from support.weights import weight_calls
variants = [Variant("MLADecode", dtype, dtype, 64, 32) for dtype in (FLOAT16, FLOAT32)]
variants.append(Variant("XQAAttention", FLOAT16, FLOAT16, 64, 64))
kernels = {k.source: k for variant in variants for k in reachable_kernels(variant, Device(90, hopper=True))}
kernels["attention/weight_parts.cu"] = layers.weight_kernel(variants[0], Device(90))
kernels["sampling/sample.cu"] = sample.kernel(Device(90))
calls = [conv_call(64, 1, FLOAT16), linear_call(64, 1, FLOAT16), *weight_calls(64, FLOAT16)]
kernels |= {k.source: k for call in calls for k in kernels_up_to(*call, Device(90))}
print(compiler_version(), *(source for source, kernel in kernels.items() if compile_kernel(kernel).cubin))
"""


@pytest.mark.slow
def test_the_oldest_nvrtc_compiles_every_source(tmp_path):
    install_aside("nvidia-cuda-nvrtc==13.0.*", tmp_path)
    printed, _ = finished(python(COMPILE_FOR_HOPPER, tmp_path, driver=False))
    version, *compiled = printed.split()
    assert (version, set(compiled)) == ("13.0", {name for name in sources() if name.endswith(".cu")})
