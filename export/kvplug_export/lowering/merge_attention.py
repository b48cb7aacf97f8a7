"""MergeAttention as a weighted sum."""

import numpy as np
import onnx_ir as ir

from kvplug.graph.toolkit import FLOAT, Builder
from kvplug.ops.schema import Call


def lower_merge_attention(
    op: Builder, call: Call, output_a: ir.Value, lse_a: ir.Value, output_b: ir.Value, lse_b: ir.Value
) -> list[ir.Value]:
    shift = op("Max", lse_a, lse_b)
    shift = op("Where", op("Equal", shift, -np.inf), 0.0, shift)
    weight_a, weight_b = (op("Exp", op("Sub", lse, shift)) for lse in (lse_a, lse_b))
    total = op("Add", weight_a, weight_b)

    def term(output: ir.Value, lse: ir.Value, weight: ir.Value) -> ir.Value:
        weighted = op("Mul", op.cast(output, FLOAT), op("Unsqueeze", op("Div", weight, total), [2]))
        return op("Where", op("Unsqueeze", op("Equal", lse, -np.inf), [2]), 0.0, weighted)

    output = op("Add", term(output_a, lse_a, weight_a), term(output_b, lse_b, weight_b))
    return [op.cast(output, ir.DataType.from_numpy(call.outputs[0].dtype), FLOAT), op("Add", shift, op("Log", total))]
