"""Inferring and running one standard op at a time, with onnx's own shape inference and reference implementation."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from kvplug.dtypes import Array

Static = tuple[ir.DataType, tuple[int, ...]]


class Op:
    """An op with its attributes. Layers repeat, so each is prepared once and remembers its shapes."""

    def __init__(self, serialised: bytes, opset: int) -> None:
        self.proto = onnx.NodeProto.FromString(serialised)
        self.opset = opset
        self._known: dict[object, list[Static | None]] = {}

    def infer(self, specs: Mapping[str, Static], sizes: Mapping[str, Array]) -> list[Static | None]:
        """Return each output's type and shape, or None for one whose shape cannot be inferred."""
        key = (*specs.values(), *(array.tobytes() for array in sizes.values()))
        if key not in self._known:
            types = {name: onnx.helper.make_tensor_type_proto(*spec) for name, spec in specs.items()}
            data = {name: onnx.numpy_helper.from_array(array) for name, array in sizes.items()}
            schema = onnx.defs.get_schema(self.proto.op_type, self.opset)
            imports = [onnx.helper.make_opsetid("", self.opset)]
            found = onnx.shape_inference.infer_node_outputs(schema, self.proto, types, data, opset_imports=imports)
            self._known[key] = [_static(found.get(name, onnx.TypeProto()).tensor_type) for name in self.proto.output]
        return self._known[key]

    def run(self, arrays: Mapping[str, Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return [np.asarray(array) for array in self._evaluator.run(None, arrays)]

    @cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(self.proto, opsets={"": self.opset})


def op_finder(opset: int) -> Callable[[ir.Node], Op]:
    """Return a function that gives a node's `Op`, whose inputs are named in0, in1 and so on. Equal nodes share one."""
    shared = cache(Op)

    @cache
    def op_of(node: ir.Node) -> Op:
        proto = onnx.NodeProto(
            op_type=node.op_type,
            input=["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)],
            output=[f"out{index}" for index in range(len(node.outputs))],
            attribute=[ir.serde.serialize_attribute(item) for item in node.attributes.values()],
        )
        return shared(proto.SerializeToString(), opset)

    return op_of


def _static(tensor: onnx.TypeProto.Tensor) -> Static | None:
    if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        return None
    return ir.DataType(tensor.elem_type), tuple(dim.dim_value for dim in tensor.shape.dim)
