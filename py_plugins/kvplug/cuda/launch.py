"""Putting a plan on a stream."""

import ctypes
import struct
import threading
import warnings
from collections.abc import Sequence
from functools import cache
from operator import add, itemgetter
from typing import Any

from kvplug.cuda import driver
from kvplug.cuda.cubins import cubin
from kvplug.cuda.plan import Copy, Kernel, Launch, Plan
from kvplug.errors import KvplugError

PLAIN_SHARED_BYTES = 48 * 1024  # what a kernel can have without asking

_this_thread = threading.local()


class CacheCopyWarning(RuntimeWarning):
    """A cache was not updated in place."""


def cache_copies() -> int:
    """How often this thread has had to copy a cache."""
    return int(getattr(_this_thread, "cache_copies", 0))


class PreparedPlan:
    """A plan with its kernels loaded into the current context and its arguments packed. For one thread at a time."""

    def __init__(self, plan: Plan, tensors: Sequence[str]) -> None:
        """`tensors` names the addresses that `launch` will get, in their order."""
        at = {name: index for index, name in enumerate(tensors)}
        self._launches = [_PreparedLaunch(launch, at) for launch in plan.launches]
        self._aligned = [(at[name], name, size) for name, size in plan.alignments.items() if size > 1]
        self._updates = [(at[copy.target], at[copy.source], copy) for copy in plan.copies]
        self._launch_kernel = driver.bindings().cuLaunchKernelEx
        self._addresses: list[int] = []
        self._copies: list[tuple[int, int, Copy]] = []
        self._stream = 0

    def launch(self, addresses: list[int], stream: int) -> None:
        """It neither waits nor allocates, so it can be captured in a graph."""
        if addresses != self._addresses:
            self._point_to(addresses)
        if stream != self._stream:
            self._stream = stream
            for launch in self._launches:
                launch.config.hStream = stream
        for target, source, copy in self._copies:
            _copy_cache(target, source, copy, stream)
        for launch in self._launches:
            (status,) = self._launch_kernel(launch.config, launch.function, launch.arguments, 0)
            if status:
                driver.check("cuLaunchKernelEx", status)

    def _point_to(self, addresses: list[int]) -> None:
        for index, name, alignment in self._aligned:
            if addresses[index] % alignment:
                raise KvplugError(f"{name} is at {addresses[index]:#x}, but must be aligned to {alignment} bytes.")
        if self._updates:
            pairs = [(addresses[target], addresses[source], copy) for target, source, copy in self._updates]
            self._copies = [pair for pair in pairs if pair[0] != pair[1]]
        with_null = [*addresses, 0]
        for launch in self._launches:
            launch.pack(launch.params, 0, *map(add, launch.bases(with_null), launch.offsets))
        self._addresses = addresses


class _PreparedLaunch:
    def __init__(self, launch: Launch, at: dict[str, int]) -> None:
        self.function = loaded_function(launch)
        self.config = _config(launch)
        self.bases = itemgetter(*(at.get(pointer.tensor, -1) for pointer in launch.pointers))
        self.offsets = [pointer.offset for pointer in launch.pointers]
        self.pack = struct.Struct(f"{len(self.offsets)}Q").pack_into
        self.params = ctypes.create_string_buffer(bytes(8 * len(self.offsets)) + launch.constants)
        self._argument_list = ctypes.pointer(self.params)
        self.arguments = ctypes.addressof(self._argument_list)


def loaded_function(launch: Launch) -> Any:
    """In the current context, where it stays for as long as that lives: a captured graph may still use it."""
    return _function(launch.kernel, driver.context_id(), max(launch.shared_bytes, PLAIN_SHARED_BYTES))


def _copy_cache(target: int, source: int, copy: Copy, stream: int) -> None:
    _this_thread.cache_copies = cache_copies() + 1
    message = (
        "ReshapeAndCache copies the whole cache on every run. Bind each cache's output to the buffer of its input."
    )
    warnings.warn(message, CacheCopyWarning, stacklevel=1)
    driver.call("cuMemcpyDtoDAsync", target, source, copy.nbytes, stream)


def _config(launch: Launch) -> Any:
    cuda = driver.bindings()
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *launch.grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    if launch.starts_early:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


@cache
def _function(kernel: Kernel, context: int, shared_bytes: int) -> Any:
    image = cubin(kernel)
    try:
        function = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", image), kernel.name.encode())
    except KvplugError as error:
        raise KvplugError(f"{kernel} does not load. {error} Is the driver older than NVRTC's major version?") from None
    if shared_bytes > PLAIN_SHARED_BYTES:
        attribute = driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.call("cuFuncSetAttribute", function, attribute, shared_bytes)
    return function
