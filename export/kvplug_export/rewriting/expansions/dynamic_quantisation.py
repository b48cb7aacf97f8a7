"""Making `DynamicQuantizeLinear` take a range for each token.

Its one range for a whole step would tie each sequence to its neighbours. A token's own range is the one that the source
gives it when it decodes that token alone.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from kvplug.graph.toolkit import Builder, Refusal, kind, operand, optional, replace_value


def quantise_by_token(op: Builder, node: ir.Node, width: int) -> None:
    rows = operand(node, 0)
    old_levels, old_scale, old_zero = node.outputs
    matmuls = old_levels.consumers()
    if (
        any(kind(item) != "MatMulInteger" or optional(item, 2) is not old_zero for item in matmuls)
        or any(item not in matmuls for item in old_zero.consumers())
        or any(kind(item) != "Mul" for item in old_scale.consumers())
    ):
        raise Refusal(node, "takes one range over all tokens of a step, and feeds something other than MatMulInteger.")

    low = op("Min", op("ReduceMin", rows, [-1]), 0.0)
    high = op("Max", op("ReduceMax", rows, [-1]), 0.0)
    scale = op("Max", op("Div", op("Sub", high, low), 255.0), np.finfo(np.float32).tiny)
    zero = op("Round", op("Div", op("Neg", low), scale))
    levels = op.cast(op("Clip", op("Add", op("Round", op("Div", rows, scale)), zero), 0.0, 255.0), ir.DataType.UINT8)
    zero = op.cast(zero, ir.DataType.INT32)

    def matmul(old: ir.Node) -> list[ir.Value]:
        # MatMulInteger takes no zero point for each row, so it is taken off afterwards.
        weights = operand(old, 1), None, optional(old, 3)
        column_sums = op("MatMulInteger", np.ones((1, width), np.uint8), *weights)
        return [op("Sub", op("MatMulInteger", levels, *weights), op("Mul", zero, column_sums))]

    replace_value(old_scale, scale)
    for item in matmuls:
        op.substitute(item, partial(matmul, item))
