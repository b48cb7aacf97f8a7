"""Loading a plan's kernels, and launching them on a stream."""

import ctypes
import struct
import threading
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from operator import add, itemgetter
from typing import Any

from kvplug.cuda import driver
from kvplug.cuda.cubins import cubin
from kvplug.cuda.plan import Copy, Kernel, Launch, Plan
from kvplug.errors import KvplugError

DEFAULT_SHARED_BYTES = 48 * 1024  # more dynamic shared memory than this needs an opt-in

_this_thread = threading.local()


class CacheCopyWarning(RuntimeWarning):
    """A cache was not updated in place."""


def cache_copies() -> int:
    """Return how often this thread has had to copy a cache."""
    return int(getattr(_this_thread, "cache_copies", 0))


class PreparedPlan:
    """A plan with its kernels loaded into the current context and its arguments packed. For one thread at a time."""

    def __init__(self, plan: Plan, tensors: Sequence[str], cubins: Mapping[Kernel, bytes] | None = None) -> None:
        """Load the plan's kernels, from `cubins` if given, and otherwise from the kernel cache.

        `tensors` names the addresses that `launch` will get, in their order.
        """
        index_of = {name: index for index, name in enumerate(tensors)}
        self._launches = [
            _PreparedLaunch(launch, index_of, cubins[launch.kernel] if cubins else None) for launch in plan.launches
        ]
        self._aligned = [(index_of[name], name, size) for name, size in plan.alignments.items() if size > 1]
        self._updates = [(index_of[copy.target], index_of[copy.source], copy) for copy in plan.copies]
        self._launch_kernel = driver.bindings().cuLaunchKernelEx
        self._addresses: list[int] = []
        self._copies: list[tuple[int, int, Copy]] = []
        self._stream = 0

    def launch(self, addresses: list[int], stream: int) -> None:
        """Queue the plan's kernels. This neither waits nor allocates, so it can be captured in a CUDA graph."""
        if addresses != self._addresses:
            self._set_addresses(addresses)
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

    def _set_addresses(self, addresses: list[int]) -> None:
        for index, name, alignment in self._aligned:
            if addresses[index] % alignment:
                raise KvplugError(f"{name} is at {addresses[index]:#x}, but must be aligned to {alignment} bytes.")
        if self._updates:
            pairs = [(addresses[target], addresses[source], copy) for target, source, copy in self._updates]
            self._copies = [pair for pair in pairs if pair[0] != pair[1]]
        # A tensor that the call lacks has index -1, and so gets a null pointer. itemgetter and map keep this fast:
        # it runs inside TensorRT's enqueue.
        with_null = [*addresses, 0]
        for launch in self._launches:
            launch.pack(launch.params, 0, *map(add, launch.bases(with_null), launch.offsets))
        self._addresses = addresses


class _PreparedLaunch:
    def __init__(self, launch: Launch, index_of: dict[str, int], image: bytes | None) -> None:
        self.function = loaded_function(launch, image)
        self.config = _config(launch)
        self.bases = itemgetter(*(index_of.get(pointer.tensor, -1) for pointer in launch.pointers))
        self.offsets = [pointer.offset for pointer in launch.pointers]
        self.pack = struct.Struct(f"{len(self.offsets)}Q").pack_into
        self.params = ctypes.create_string_buffer(bytes(8 * len(self.offsets)) + launch.constants)
        self._argument_list = ctypes.pointer(self.params)
        self.arguments = ctypes.addressof(self._argument_list)


def loaded_function(launch: Launch, image: bytes | None = None) -> Any:
    """Load a launch's kernel into the current context, from `image` or else from the kernel cache.

    It stays loaded for as long as the context lives, because a captured graph may still use it.
    """
    return _function(
        launch.kernel,
        image or cubin(launch.kernel),
        driver.context_id(),
        max(launch.shared_bytes, DEFAULT_SHARED_BYTES),
    )


def _copy_cache(target: int, source: int, copy: Copy, stream: int) -> None:
    _this_thread.cache_copies = cache_copies() + 1
    warnings.warn(
        "An op copies the whole cache on every run. Bind each cache or state pool's output to the buffer of its input.",
        CacheCopyWarning,
        stacklevel=1,
    )
    driver.call("cuMemcpyDtoDAsync", target, source, copy.nbytes, stream)


def _config(launch: Launch) -> Any:
    cuda = driver.bindings()
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *launch.grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    if launch.programmatic_launch:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs = [attribute]
        config.numAttrs = 1
    return config


@cache
def _function(kernel: Kernel, image: bytes, context: int, shared_bytes: int) -> Any:
    try:
        function = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", image), kernel.name.encode())
    except KvplugError as error:
        raise KvplugError(f"{kernel} does not load. {error} Is the driver older than NVRTC's major version?") from None
    if shared_bytes > DEFAULT_SHARED_BYTES:
        attribute = driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.call("cuFuncSetAttribute", function, attribute, shared_bytes)
    return function
