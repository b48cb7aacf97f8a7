"""Other libraries' arrays and streams."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvplug.cuda import dlpack, driver
from kvplug.cuda.memory import DeviceView
from kvplug.errors import KvplugError


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__
        return int((described() if callable(described) else described)[1])
    for name in ("cuda_stream", "ptr"):  # torch and CuPy
        stream = getattr(stream, name, stream)
    if stream is None:
        return 0
    if isinstance(stream, driver.bindings().CUstream):
        return int(stream)
    if not hasattr(stream, "__index__") or not 0 <= operator.index(stream) < 2**64:
        raise KvplugError(f"stream is {stream!r}, but must be a CUDA stream or its handle.")
    return operator.index(stream)


def stream_to_order(stream: int) -> int | None:
    """Return the stream that must wait for the arrays' producers, or None during graph capture, when it cannot."""
    status, capturing = driver.bindings().cuStreamIsCapturing(stream)
    return None if not status and capturing else stream


def view_of(name: str, array: Any, stream: int | None) -> DeviceView:
    """View another library's array. If there is a `stream`, it waits for the work that is pending on the array."""
    try:
        if isinstance(array, DeviceView):
            view = array
        elif hasattr(array, "__dlpack__"):
            view = _from_dlpack(array, stream)
        elif hasattr(array, "__cuda_array_interface__"):
            view = _from_interface(array, stream)
        else:
            raise KvplugError(f"is a {type(array).__name__}, but must have __dlpack__ or __cuda_array_interface__.")
        if view.nbytes and not view.address:
            raise KvplugError("is a null pointer.")
        if view.nbytes and view.address % view.dtype.itemsize:
            raise KvplugError(f"is at {view.address:#x}, but must be aligned to {view.dtype.itemsize} bytes.")
        return view
    except KvplugError as error:
        raise KvplugError(f"{name} {error}") from error.__cause__


def device_of(name: str, view: DeviceView) -> int:
    cuda = driver.bindings()
    status, ordinal = cuda.cuPointerGetAttribute(
        cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, view.address
    )
    if status:
        raise KvplugError(f"{name} is at {view.address:#x}, which is not memory that CUDA knows ({status.name}).")
    return int(ordinal)


def _from_dlpack(array: Any, stream: int | None) -> DeviceView:
    capsule, tensor, writable = dlpack.export(array, stream)
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        _check_dense(shape, tensor.strides[: tensor.ndim], 1)
    return DeviceView(tensor.data + tensor.byte_offset, tensor.dtype, shape, capsule, writable)


def _from_interface(array: Any, stream: int | None) -> DeviceView:
    interface = array.__cuda_array_interface__
    dtype = np.dtype(interface["typestr"])
    shape = tuple(map(int, interface["shape"]))
    # The interface cannot name bfloat16 or fp8, but an array that holds them through ml_dtypes can.
    if isinstance(own := getattr(array, "dtype", None), np.dtype) and own.itemsize == dtype.itemsize:
        dtype = own
    if interface.get("mask") is not None:
        raise KvplugError("has a mask, but must be dense.")
    if interface.get("strides"):
        _check_dense(shape, interface["strides"], dtype.itemsize)
    if stream is not None and (producer := interface.get("stream")) and producer != (stream or 1):
        _order_streams(producer, stream)
    address, read_only = interface["data"]
    return DeviceView(int(address or 0), dtype, shape, array, not read_only)


def _check_dense(shape: Sequence[int], strides: Sequence[int], unit: int) -> None:
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != unit and 0 not in shape:
            raise KvplugError(f"has shape {list(shape)} and strides {list(strides)}, but must be dense and row-major.")
        unit *= size


def _order_streams(first: int, then: int) -> None:
    event = driver.call("cuEventCreate", driver.bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        driver.call("cuEventRecord", event, first)
        driver.call("cuStreamWaitEvent", then, event, 0)
    finally:
        driver.call("cuEventDestroy", event)
