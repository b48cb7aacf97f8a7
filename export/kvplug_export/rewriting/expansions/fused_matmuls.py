"""ONNX Runtime's fused matmuls, in standard ops."""

import numpy as np
import onnx_ir as ir

from kvplug.graph.builder import Builder
from kvplug.graph.nodes import attribute, operand, optional
from kvplug.graph.op_tables import MICROSOFT
from kvplug_export.rewriting.analysis import Trace


def _fused(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
    sides = []
    for index, side in enumerate("AB"):
        value = operand(node, index)
        order = list(range(len(trace.shape(value))))
        if attribute(node, f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if attribute(node, f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        sides.append(value if order == sorted(order) else op("Transpose", value, perm=order))
    result = op("MatMul", *sides)
    alpha = attribute(node, "alpha", 1)
    return [result if alpha == 1 else op("Mul", result, np.array(alpha, trace.spec(result).dtype.numpy()))]


def _integer(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
    zero: ir.Value | None
    if node.op_type == "DynamicQuantizeMatMul":
        rows, scale, zero = op.many("DynamicQuantizeLinear", 3, operand(node, 0))
        weight_scale, weight_zero, bias = operand(node, 2), optional(node, 3), optional(node, 4)
    else:
        rows, scale, weight_scale = (operand(node, index) for index in (0, 2, 3))
        zero, weight_zero, bias = (optional(node, index) for index in (4, 5, 6))
    sums = op.cast(op("MatMulInteger", rows, operand(node, 1), zero, weight_zero), trace.spec(weight_scale).dtype)
    result = op("Mul", sums, op("Mul", scale, weight_scale))
    return [result if bias is None else op("Add", result, bias)]


EXPANSIONS = {
    MICROSOFT + "FusedMatMul": _fused,
    MICROSOFT + "DynamicQuantizeMatMul": _integer,
    MICROSOFT + "MatMulIntegerToFloat": _integer,
}
