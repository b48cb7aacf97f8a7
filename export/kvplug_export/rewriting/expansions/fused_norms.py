"""ONNX Runtime's fused norms, in standard ops. Its sessions fuse them aweight."""

import onnx_ir as ir

from kvplug.graph.builder import Builder
from kvplug.graph.nodes import attribute, operand, optional
from kvplug.graph.op_tables import MICROSOFT
from kvplug_export.rewriting.analysis import Trace


def rms_norm(
    op: Builder,
    rows: ir.Value,
    dtype: ir.DataType,
    weight: ir.Value,
    result: ir.DataType,
    epsilon: float,
    axes: int = 1,
) -> ir.Value:
    """Add an RMS norm over the last `axes` of rows of type `dtype`. It is computed in float32, and cast to `result`."""
    rows = op.cast(rows, ir.DataType.FLOAT, dtype)
    mean = op("ReduceMean", op("Pow", rows, 2.0), list(range(-axes, 0)))
    return op("Mul", op.cast(op("Div", rows, op("Sqrt", op("Add", mean, epsilon))), result, ir.DataType.FLOAT), weight)


def _simplified(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value | None]:
    rows, weight = (operand(node, index) for index in range(2))
    epsilon = attribute(node, "epsilon", 1e-5)
    rank = len(trace.shape(rows))
    axes = rank - attribute(node, "axis", -1) % rank
    return [rms_norm(op, rows, trace.spec(rows).dtype, weight, trace.spec(weight).dtype, epsilon, axes)]


def _skip(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value | None]:
    is_simplified = "Simplified" in node.op_type
    weight = operand(node, 2)
    epsilon = attribute(node, "epsilon", 1e-12)
    total = op("Add", operand(node, 0), operand(node, 1))
    if (bias := optional(node, 3 if is_simplified else 4)) is not None:
        total = op("Add", total, bias)
    if is_simplified:
        normed = rms_norm(op, total, trace.spec(total).dtype, weight, trace.spec(weight).dtype, epsilon)
    else:
        normed = op("LayerNormalization", total, weight, optional(node, 3), epsilon=epsilon)
    return [normed, None, None, total]


def _embed(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value | None]:
    total = op(
        "Add", op("Gather", operand(node, 2), operand(node, 0)), op("Gather", operand(node, 3), operand(node, 8))
    )
    if (segments := optional(node, 1)) is not None:
        total = op("Add", total, op("Gather", operand(node, 4), segments))
    epsilon = attribute(node, "epsilon", 1e-12)
    return [op("LayerNormalization", total, operand(node, 5), operand(node, 6), epsilon=epsilon), None, total]


EXPANSIONS = {
    "SimplifiedLayerNormalization": _simplified,
    MICROSOFT + "SkipSimplifiedLayerNormalization": _skip,
    MICROSOFT + "SkipLayerNormalization": _skip,
    MICROSOFT + "EmbedLayerNormalization": _embed,
}
