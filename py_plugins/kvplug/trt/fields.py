"""An op's attributes as plugin fields, and back."""

import ctypes
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.ops.checks import read_attributes
from kvplug.ops.schema import Op
from kvplug.trt.library import tensorrt

# The field that holds the serialised plugin state. Saved engines use this name, so it cannot change.
STATE_FIELD = "kvplug_cargo"


class Fields:
    """A PluginFieldCollection, with the fields and arrays that it points into, which must stay alive."""

    def __init__(self, op: Op, attributes: Mapping[str, Any], state: bytes = b"") -> None:
        trt = tensorrt()
        types = {int: (np.int32, trt.PluginFieldType.INT32), float: (np.float32, trt.PluginFieldType.FLOAT32)}
        self._parts = [
            (attribute.name, np.array(value, types[attribute.kind][0], ndmin=1), types[attribute.kind][1])
            for attribute in op.attributes
            if (value := attributes[attribute.name]) is not None
        ]
        if state:
            self._parts.append((STATE_FIELD, np.frombuffer(state, np.int8), trt.PluginFieldType.UNKNOWN))
        self._fields = [trt.PluginField(*part) for part in self._parts]
        self._list = trt.PluginFieldCollection(self._fields)
        # The bindings convert that list implicitly in some threads and not in others, so convert it here.
        self.collection = trt.PluginFieldCollection_(self._list)


def read_fields(op: Op, collection: Any) -> tuple[dict[str, Any], bytes]:
    """Return the checked attributes and the serialised state, which may be empty.

    Both are copies of TensorRT's memory.
    """
    is_list = {attribute.name: bool(attribute.lengths) for attribute in op.attributes}
    given = {}
    state = b""
    for field in collection:
        if field.name == STATE_FIELD:
            state = field_data(field).tobytes()
        elif field.type.name in ("INT32", "INT64", "FLOAT32", "FLOAT64"):
            values = field_data(field).tolist()
            given[field.name] = values if is_list.get(field.name) or len(values) != 1 else values[0]
        else:
            raise KvplugError(f"attribute {field.name} is of type {field.type.name}, but must hold numbers.")
    return read_attributes(op, given), state


def field_data(field: Any) -> Array:
    """Return a copy of a field's values.

    Under NumPy 2, the bindings of TensorRT 10.8 to 10.15 repeat the first value throughout `field.data`. For those
    releases the values are read from the C++ struct.
    """
    values: Array = field.data
    if _bindings_work() or not values.size:
        return values
    # A pybind11 object holds the struct's address after its header, and the struct holds the data's after the name's.
    struct = ctypes.c_void_p.from_address(id(field) + object.__basicsize__).value or 0
    address = (ctypes.c_size_t * 2).from_address(struct)[1]
    return np.frombuffer(ctypes.string_at(address, values.nbytes), values.dtype)


@cache
def _bindings_work() -> bool:
    probe = np.array([1, 2], np.int32)
    field = tensorrt().PluginField("probe", probe, tensorrt().PluginFieldType.INT32)
    return bool(np.array_equal(field.data, probe))
