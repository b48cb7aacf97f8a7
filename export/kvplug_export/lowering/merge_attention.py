"""MergeAttention as a weighted sum."""

from typing import Any

import onnx_ir as ir

from kvplug.ops.schema import Call
from kvplug_export.lowering.pieces import FLOAT, NEGATIVE_INFINITY, Builder, cast


def lower(
    op: Builder, call: Call, output_a: ir.Value, lse_a: ir.Value, output_b: ir.Value, lse_b: ir.Value
) -> list[ir.Value]:
    shift = op.Max(lse_a, lse_b)
    shift = op.Where(op.Equal(shift, NEGATIVE_INFINITY), 0.0, shift)
    weight_a, weight_b = op.Exp(op.Sub(lse_a, shift)), op.Exp(op.Sub(lse_b, shift))
    total = op.Add(weight_a, weight_b)

    def share(output: ir.Value, lse: ir.Value, weight: ir.Value) -> Any:
        weighted = op.Mul(cast(op, output, FLOAT), op.Unsqueeze(op.Div(weight, total), [2]))
        return op.Where(op.Unsqueeze(op.Equal(lse, NEGATIVE_INFINITY), [2]), 0.0, weighted)

    output = op.Add(share(output_a, lse_a, weight_a), share(output_b, lse_b, weight_b))
    return [cast(op, output, ir.DataType.from_numpy(call.outputs[0].dtype)), op.Add(shift, op.Log(total))]
