"""Reading a PluginField's values.

Under NumPy 2, the bindings of TensorRT 10.8 to 10.15 give `field.data` as its first value over and over. For those
releases the values are read from the C++ struct.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from kvplug.dtypes import Array
from kvplug.trt.library import tensorrt


def field_data(field: Any) -> Array:
    """A copy."""
    values: Array = field.data
    if _bindings_work() or not values.size:
        return values
    # A pybind11 object holds the struct's address after its header, and the struct holds the data's after the name's.
    struct = ctypes.c_void_p.from_address(id(field) + object.__basicsize__).value or 0
    address = (ctypes.c_size_t * 2).from_address(struct)[1]
    return np.frombuffer(ctypes.string_at(address, values.nbytes), values.dtype)


@cache
def _bindings_work() -> bool:
    trt, probe = tensorrt(), np.array([1, 2], np.int32)
    return bool(np.array_equal(trt.PluginField("probe", probe, trt.PluginFieldType.INT32).data, probe))
