"""`DynamicQuantizeLinear` takes one range for a whole step, which would tie each sequence to its neighbours.

Here each token gets its own range: the very one that the source gives it when it decodes that token alone.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from kvplug.graph.nodes import Builder, Refusal, kind, operand, optional, replace


def quantise_by_token(op: Builder, node: ir.Node, width: int) -> None:
    rows, (old_levels, old_scale, old_zero) = operand(node, 0), node.outputs
    products = old_levels.consumers()
    if (
        any(kind(item) != "MatMulInteger" or optional(item, 2) is not old_zero for item in products)
        or any(item not in products for item in old_zero.consumers())
        or any(kind(item) != "Mul" for item in old_scale.consumers())
    ):
        raise Refusal(node, "takes one range over all tokens of a step, and feeds something other than MatMulInteger.")

    low, high = op("Min", op("ReduceMin", rows, [-1]), 0.0), op("Max", op("ReduceMax", rows, [-1]), 0.0)
    scale = op("Max", op("Div", op("Sub", high, low), 255.0), np.finfo(np.float32).tiny)
    zero = op("Round", op("Div", op("Neg", low), scale))
    levels = op("Clip", op("Add", op("Round", op("Div", rows, scale)), zero), 0.0, 255.0)
    levels, zero = op("Cast", levels, to=ir.DataType.UINT8), op("Cast", zero, to=ir.DataType.INT32)

    def product(old: ir.Node) -> list[ir.Value]:
        # MatMulInteger takes no zero point for each row, so it is taken off afterwards.
        weights = operand(old, 1), None, optional(old, 3)
        column_sums = op("MatMulInteger", np.ones((1, width), np.uint8), *weights)
        return [op("Sub", op("MatMulInteger", levels, *weights), op("Mul", zero, column_sums))]

    replace(old_scale, scale)
    for item in products:
        op.substitute(item, partial(product, item))
