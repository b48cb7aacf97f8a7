"""An op's attributes as plugin fields, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvplug.errors import KvplugError
from kvplug.ops.checks import read_attributes
from kvplug.ops.schema import Op
from kvplug.trt.field_data import field_data
from kvplug.trt.library import tensorrt

CARGO = "kvplug_cargo"


class Fields:
    """A PluginFieldCollection points into its fields, and they into their arrays. This keeps them all alive."""

    def __init__(self, op: Op, attributes: Mapping[str, Any], cargo: bytes = b"") -> None:
        trt = tensorrt()
        types = {int: (np.int32, trt.PluginFieldType.INT32), float: (np.float32, trt.PluginFieldType.FLOAT32)}
        self._parts = [
            (attribute.name, np.array(value, types[attribute.kind][0], ndmin=1), types[attribute.kind][1])
            for attribute in op.attributes
            if (value := attributes[attribute.name]) is not None
        ]
        if cargo:
            self._parts.append((CARGO, np.frombuffer(cargo, np.int8), trt.PluginFieldType.UNKNOWN))
        self._fields = [trt.PluginField(*part) for part in self._parts]
        self._list = trt.PluginFieldCollection(self._fields)
        # That is only a list of fields, which the bindings can convert by themselves in some threads and not in others.
        self.collection = trt.PluginFieldCollection_(self._list)

    @classmethod
    def declaring(cls, op: Op) -> "Fields":
        return cls(op, {attribute.name: () for attribute in op.attributes})


def read_fields(op: Op, collection: Any) -> tuple[dict[str, Any], bytes]:
    """The checked attributes, and the cargo if there is any. The collection's memory is TensorRT's, and is copied."""
    is_list = {attribute.name: bool(attribute.lengths) for attribute in op.attributes}
    given, cargo = {}, b""
    for field in collection:
        if field.name == CARGO:
            cargo = field_data(field).tobytes()
        elif field.type.name in ("INT32", "INT64", "FLOAT32", "FLOAT64"):
            values = field_data(field).tolist()
            given[field.name] = values if is_list.get(field.name) or len(values) != 1 else values[0]
        else:
            raise KvplugError(f"attribute {field.name} is of type {field.type.name}, but must hold numbers.")
    return read_attributes(op, given), cargo
