"""Putting a plan on a stream."""

import ctypes
import math
import struct
import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

from kvplug.cuda import driver
from kvplug.cuda.cubins import cubin
from kvplug.cuda.plan import Kernel, Launch, Plan
from kvplug.errors import KvplugError
from kvplug.ops.schema import Call, Op

PLAIN_SHARED_BYTES = 48 * 1024  # what a kernel can have without asking


class CacheCopyWarning(RuntimeWarning):
    """A cache was not updated in place."""


def launch_plan(plan: Plan, addresses: Mapping[str, int], stream: int) -> None:
    """In the current context. It neither waits nor allocates, so it can be captured in a graph."""
    for name, alignment in plan.alignments.items():
        if addresses[name] % alignment:
            raise KvplugError(f"{name} is at {addresses[name]:#x}, but must be aligned to {alignment} bytes.")
    context = driver.context_id()
    functions = [
        _function(launch.kernel, context, max(launch.shared_bytes, PLAIN_SHARED_BYTES)) for launch in plan.launches
    ]
    for launch, function in zip(plan.launches, functions, strict=True):
        pointers = [addresses[name] + offset if name in addresses else 0 for name, offset in launch.pointers]
        params = ctypes.create_string_buffer(struct.pack(f"{len(pointers)}Q", *pointers) + launch.constants)
        arguments = ctypes.c_void_p(ctypes.addressof(params))
        driver.call("cuLaunchKernelEx", _config(launch, stream), function, ctypes.addressof(arguments), 0)


def copy_updated_inputs(op: Op, call: Call, addresses: Mapping[str, int], stream: int) -> None:
    """Kernels write through an output's pointer, so one that is not in its input's place starts as a copy of it."""
    for tensor in op.outputs[: len(call.outputs)]:
        if tensor.updates and addresses[tensor.name] != addresses[tensor.updates]:
            nbytes = math.prod(call.shape(tensor)) * call.inputs[tensor.updates].dtype.itemsize
            warnings.warn(
                f"{op.name}: a cache's output is not bound to its input's buffer, so each run copies the whole cache.",
                CacheCopyWarning,
                stacklevel=1,
            )
            driver.call("cuMemcpyDtoDAsync", addresses[tensor.name], addresses[tensor.updates], nbytes, stream)


def _config(launch: Launch, stream: int) -> Any:
    cuda = driver.bindings()
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *launch.grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    config.hStream = stream
    if launch.starts_early:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


@cache
def _function(kernel: Kernel, context: int, shared_bytes: int) -> Any:
    """The module stays loaded for as long as the context lives: a captured graph may still use it."""
    image = cubin(kernel)
    try:
        function = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", image), kernel.name.encode())
    except KvplugError as error:
        raise KvplugError(f"{kernel} does not load. {error} Is the driver older than NVRTC's major version?") from None
    if shared_bytes > PLAIN_SHARED_BYTES:
        attribute = driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.call("cuFuncSetAttribute", function, attribute, shared_bytes)
    return function
