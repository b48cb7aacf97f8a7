"""Reading a DLPack capsule."""

import ctypes
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from kvplug.dtypes import BFLOAT16, FLOAT8, Array, DType
from kvplug.errors import KvplugError

HOST_MEMORY = (1, 3)  # plain, and pinned
DEVICE_MEMORY = (2, 13)  # CUDA, and CUDA's managed memory
READ_ONLY, COPIED = 1, 2
KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
LOW_PRECISION_FLOATS = {(4, 16): BFLOAT16, (10, 8): FLOAT8}

# Functions of our own, since setting the types on ctypes.pythonapi's would change them for every library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(Structure):
    _fields_ = [
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]

    @property
    def dtype(self) -> DType:
        if self.lanes == 1 and (self.code, self.bits) in LOW_PRECISION_FLOATS:
            return LOW_PRECISION_FLOATS[self.code, self.bits]
        if self.lanes == 1 and self.code in KINDS and self.bits % 8 == 0:
            return np.dtype(f"{KINDS[self.code]}{self.bits // 8}")
        raise KvplugError(f"has DLPack type {self.code} of {self.bits} bits, which no op takes.")


class Versioned(Structure):
    _fields_ = [
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    ]


def export(array: Any, stream: int | None) -> tuple[Any, Tensor, bool]:
    """Export a device array for use on `stream`.

    Return the capsule, which keeps the memory alive, the tensor, and whether writing to that changes the array.
    """
    if array.__dlpack_device__()[0] not in DEVICE_MEMORY:
        raise KvplugError("is not in a GPU's memory.")
    # DLPack writes -1 for no stream, and 1 for the default stream.
    return _export(array, -1 if stream is None else stream or 1)


def host_array(array: Any) -> Array:
    """View a host array as a NumPy array, without a copy. NumPy's own `from_dlpack` has no bfloat16."""
    if array.__dlpack_device__()[0] not in HOST_MEMORY:
        raise KvplugError("is not in the host's memory.")
    capsule, tensor, writable = _export(array, None)
    size = tensor.dtype.itemsize
    interface = {
        "shape": tuple(tensor.shape[: tensor.ndim]),
        "strides": tuple(stride * size for stride in tensor.strides[: tensor.ndim]) if tensor.strides else None,
        "typestr": f"|V{size}",
        "data": (tensor.data + tensor.byte_offset, not writable),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule)).view(tensor.dtype)


def _export(array: Any, stream: int | None) -> tuple[Any, Tensor, bool]:
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise KvplugError(f"cannot be exported through DLPack: {error}") from error
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return capsule, Tensor.from_address(address), True
    versioned = Versioned.from_address(address)
    return capsule, versioned.tensor, not versioned.flags & (READ_ONLY | COPIED)
