"""The values of a whole model, and their types."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes import common

from kvplug.ops import DOMAIN, find_op
from kvplug.ops.schema import CACHE, TypeGroup

FLOAT = ir.DataType.FLOAT
INT64 = ir.DataType.INT64
HALF_TYPES = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)  # the less precise first


def infer_types(model: ir.Model) -> None:
    """Give every value a type, in place. Functions are inlined first, since their bodies have no types."""
    if model.functions:
        common.InlinePass()(model)
    if any(value.name and value.dtype is None for value in all_values(model)):
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    """Yield each value once, including those of subgraphs."""
    for graph in model.graphs():
        yield from dict.fromkeys((*graph.inputs, *graph.initializers.values()))
        for node in graph:
            yield from node.outputs


def uses_type(model: ir.Model, dtype: ir.DataType) -> bool:
    infer_types(model)
    return any(value.dtype == dtype for value in all_values(model))


def caches(model: ir.Model) -> set[ir.Value]:
    """Return the paged caches that kvplug's nodes take and return."""
    return in_group(model, CACHE)


def in_group(model: ir.Model, group: TypeGroup) -> set[ir.Value]:
    """Return the inputs and outputs of kvplug's nodes that their schemas put in this type group."""
    return {
        value
        for node in model.graph.all_nodes()
        if node.domain == DOMAIN
        for values, declared in (
            (node.inputs, find_op(node.op_type).inputs),
            (node.outputs, find_op(node.op_type).outputs),
        )
        for value, tensor in zip(values, declared, strict=False)
        if value is not None and tensor.group is group
    }
