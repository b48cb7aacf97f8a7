"""Models of a single node."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from kvplug.dtypes import DType
from kvplug.ops.schema import DOMAIN, OPSET, Op, Size, TensorSpec


def value_info(name: str, dtype: DType, shape: Sequence[Size] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def one_op_model(op: Op, inputs: Mapping[str, TensorSpec], attributes: Mapping[str, Any]) -> onnx.ModelProto:
    """Its outputs have their schema's names, and no types, so that those must be inferred."""
    settings = {attribute.name: attribute.default for attribute in op.attributes} | dict(attributes)
    outputs = [tensor.name for tensor in op.outputs if not tensor.present_if or settings[tensor.present_if]]
    node = helper.make_node(op.name, list(inputs), outputs, domain=DOMAIN, **attributes)
    described = [value_info(name, *spec) for name, spec in inputs.items()]
    graph = helper.make_graph([node], op.name, described, [*map(helper.make_empty_tensor_value_info, outputs)])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
