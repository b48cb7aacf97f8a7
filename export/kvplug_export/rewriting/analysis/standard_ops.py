"""One standard op at a time, by onnx's own shape inference and reference implementation."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from kvplug.dtypes import Array

Static = tuple[ir.DataType, tuple[int, ...]]


class Op:
    """An op with its attributes. Layers repeat, so each is prepared once and remembers its shapes."""

    def __init__(self, proto: onnx.NodeProto, opset: int) -> None:
        self.proto, self.opset = proto, opset
        self._known: dict[object, list[Static | None]] = {}

    def infer(self, specs: Mapping[str, Static], sizes: Mapping[str, Array]) -> list[Static | None]:
        """None for an output whose shape is open."""
        key = (*specs.values(), *(array.tobytes() for array in sizes.values()))
        if key not in self._known:
            types = {name: onnx.helper.make_tensor_type_proto(*spec) for name, spec in specs.items()}
            data = {name: onnx.numpy_helper.from_array(array) for name, array in sizes.items()}
            schema = onnx.defs.get_schema(self.proto.op_type, self.opset)
            imports = [onnx.helper.make_opsetid("", self.opset)]
            found = onnx.shape_inference.infer_node_outputs(schema, self.proto, types, data, opset_imports=imports)
            self._known[key] = [_static(found.get(name)) for name in self.proto.output]
        return self._known[key]

    def run(self, arrays: Mapping[str, Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return [np.asarray(array) for array in self._evaluator.run(None, arrays)]

    @cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(self.proto, opsets={"": self.opset})


class Ops:
    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._by_node: dict[ir.Node, Op] = {}
        self._by_content: dict[bytes, Op] = {}

    def __getitem__(self, node: ir.Node) -> Op:
        if node not in self._by_node:
            proto = onnx.NodeProto(
                op_type=node.op_type,
                input=["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)],
                output=[f"out{index}" for index in range(len(node.outputs))],
                attribute=[ir.serde.serialize_attribute(item) for item in node.attributes.values()],
            )
            self._by_node[node] = self._by_content.setdefault(proto.SerializeToString(), Op(proto, self._opset))
        return self._by_node[node]


def _static(found: onnx.TypeProto | None) -> Static | None:
    if found is None or not found.tensor_type.HasField("shape"):
        return None
    shape = found.tensor_type.shape.dim
    if not all(dim.HasField("dim_value") for dim in shape):
        return None
    return ir.DataType(found.tensor_type.elem_type), tuple(dim.dim_value for dim in shape)
