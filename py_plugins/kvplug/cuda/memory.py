"""Device memory of kvplug's own, and copies to and from the host."""

import ctypes
import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from kvplug.cuda import driver
from kvplug.dtypes import Array, DType
from kvplug.errors import KvplugError

NOWHERE = 256  # an address for an empty array, where a runtime refuses a null one


class DeviceView:
    """A dense array in device memory that something else owns."""

    def __init__(self, address: int, dtype: DType, shape: tuple[int, ...], owner: Any = None, writable: bool = True):
        self.address = address
        self.dtype = dtype
        self.shape = shape
        self.owner = owner
        self.writable = writable
        self.nbytes = math.prod(shape) * dtype.itemsize

    def part(self, start: int, shape: tuple[int, ...]) -> "DeviceView":
        """Return a view with another shape, from element `start` on."""
        return DeviceView(self.address + start * self.dtype.itemsize, self.dtype, shape, self, self.writable)

    def overlaps(self, other: "DeviceView") -> bool:
        return max(self.address, other.address) < min(self.address + self.nbytes, other.address + other.nbytes)

    def download(self, stream: int = 0, out: Array | None = None) -> Array:
        """Copy the array to the host, into `out` or a new array, and wait for the stream."""
        array = np.empty(self.shape, self.dtype) if out is None else out
        assert array.nbytes == self.nbytes and array.flags.c_contiguous
        if self.nbytes:
            driver.call("cuMemcpyDtoHAsync", array.ctypes.data, self.address, self.nbytes, stream)
        driver.call("cuStreamSynchronize", stream)
        return array

    def upload(self, array: Array, stream: int = 0) -> None:
        """Copy `array` to the device, without waiting for the stream. Unless it is pinned, it may then be reused."""
        array = np.ascontiguousarray(array, self.dtype).reshape(self.shape)
        if self.nbytes:
            driver.call("cuMemcpyHtoDAsync", self.address, array.ctypes.data, self.nbytes, stream)


def empty(shape: tuple[int, ...], dtype: DType) -> DeviceView:
    """Allocate an array in the current context. It is freed with the last view that names it as its owner."""
    view = DeviceView(0, dtype, shape)
    if view.nbytes:
        view.address = int(driver.call("cuMemAlloc", view.nbytes))
        weakref.finalize(view, _free, "cuMemFree", driver.call("cuCtxGetCurrent"), view.address).atexit = False
    return view


def pinned(size: int, dtype: DType) -> Array:
    """Allocate a vector in page-locked host memory, which a GPU copies without staging. Its last view frees it."""
    address = int(driver.call("cuMemHostAlloc", size * dtype.itemsize, 0))
    buffer = (ctypes.c_byte * (size * dtype.itemsize)).from_address(address)
    weakref.finalize(buffer, _free, "cuMemFreeHost", driver.call("cuCtxGetCurrent"), address).atexit = False
    return np.frombuffer(memoryview(buffer), dtype)


def uploaded(array: Array, stream: int = 0) -> DeviceView:
    view = empty(array.shape, array.dtype)
    view.upload(array, stream)
    return view


@contextmanager
def scratch(nbytes: int, ordinal: int, stream: int) -> Iterator[int]:
    """Borrow stream-ordered memory for the work that the block queues on `stream`, and yield its address."""
    address = driver.call("cuMemAllocFromPoolAsync", nbytes, _pool(ordinal), stream)
    try:
        yield int(address)
    finally:
        driver.call("cuMemFreeAsync", address, stream)


@cache
def _pool(ordinal: int) -> Any:
    """Create a memory pool that keeps its memory. The default one releases it at every sync, and remapping is slow."""
    if not driver.device_attribute(ordinal, "MEMORY_POOLS_SUPPORTED"):
        raise KvplugError("this device has no memory pools, so the call needs a workspace.")
    cuda = driver.bindings()
    properties = cuda.CUmemPoolProps()
    properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    pool = driver.call("cuMemPoolCreate", properties)
    threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    driver.call("cuMemPoolSetAttribute", pool, threshold, cuda.cuuint64_t(2**64 - 1))
    return pool


def _free(function: str, context: Any, address: int) -> None:
    # The collector may run in any thread, and after the context has gone, which took the memory with it.
    with suppress(KvplugError):
        driver.call("cuCtxPushCurrent", context)
        try:
            driver.call(function, address)
        finally:
            driver.call("cuCtxPopCurrent")
