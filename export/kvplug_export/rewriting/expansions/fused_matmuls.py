"""ONNX Runtime's fused matrix products, in standard ops."""

import numpy as np
import onnx_ir as ir

from kvplug.graph.nodes import MICROSOFT, Builder, attribute, operand, optional
from kvplug_export.rewriting.analysis.trace import Trace


def _fused(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
    sides = []
    for index, side in enumerate("AB"):
        value = operand(node, index)
        order = list(range(len(trace.shape(value))))
        if attribute(node, f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if attribute(node, f"trans{side}"):
            order[-2:] = order[:-3:-1]
        sides.append(value if order == sorted(order) else op("Transpose", value, perm=order))
    product, alpha = op("MatMul", *sides), attribute(node, "alpha", 1)
    return [product if alpha == 1 else op("Mul", product, np.array(alpha, trace.spec(product).dtype.numpy()))]


def _integer(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
    weight_scale = operand(node, 2 if node.op_type == "DynamicQuantizeMatMul" else 3)
    if node.op_type == "DynamicQuantizeMatMul":
        rows, scale, zero = op.many("DynamicQuantizeLinear", 3, operand(node, 0))
        zeros, bias = [zero, optional(node, 3)], optional(node, 4)
    else:
        rows, scale = operand(node, 0), operand(node, 2)
        zeros, bias = [optional(node, 4), optional(node, 5)], optional(node, 6)
    sums = op("Cast", op("MatMulInteger", rows, operand(node, 1), *zeros), to=trace.spec(weight_scale).dtype)
    product = op("Mul", sums, op("Mul", scale, weight_scale))
    return [product if bias is None else op("Add", product, bias)]


EXPANSIONS = {
    MICROSOFT + "FusedMatMul": _fused,
    MICROSOFT + "DynamicQuantizeMatMul": _integer,
    MICROSOFT + "MatMulIntegerToFloat": _integer,
}
