"""The body of every lowered attention op: MatMul and a masked softmax, in float32.

Every token is multiplied with every sequence's keys, and keeps the result for its own. That wastes work in a batch, but
the shapes stay independent of the lengths, and one sequence's NaN cannot reach another.
"""

import numpy as np
import onnx_ir as ir

from kvplug.graph.metadata import BASELINE_TYPE_KEY
from kvplug.graph.toolkit import FLOAT, Builder
from kvplug.ops.schema import Call
from kvplug_export.lowering.layout import StepLayout


def attend(
    op: Builder,
    call: Call,
    step: StepLayout,
    queries: ir.Value,
    keys: ir.Value,
    values: ir.Value,
    tree_mask: ir.Value | None = None,
) -> list[ir.Value]:
    """Return the op's outputs. Queries are `[tokens, heads, size]`, the rest `[batch, capacity, kv_heads, size]`."""
    attributes = call.attributes
    tokens, heads, key_size = (op.size(queries, axis) for axis in range(3))
    kv_heads = op.size(keys, 2)
    group = op("Div", heads, kv_heads)

    def matmul_own_sequence(rows: ir.Value, matrices: ir.Value) -> ir.Value:
        """Multiply `[kv_heads, tokens, group, m]` by `[kv_heads, batch, m, n]` into `[kv_heads, tokens, group, n]`."""
        pairs = op("MatMul", op.reshape(rows, kv_heads, 1, op("Mul", tokens, group), op.size(matrices, 2)), matrices)
        pairs = op.reshape(pairs, kv_heads, op("Mul", op.size(keys, 0), tokens), group, op.size(matrices, 3))
        return op("Gather", pairs, op("Add", op("Mul", step.sequence, tokens), op.arange(tokens)), axis=1)

    def by_token(rows: ir.Value, *size: ir.Value) -> ir.Value:
        return op.reshape(op("Transpose", rows, perm=[1, 0, 2, 3]), tokens, heads, *size)

    grouped = op("Transpose", op.reshape(queries, tokens, kv_heads, group, key_size), perm=[1, 0, 2, 3])
    scores = matmul_own_sequence(grouped, op("Transpose", keys, perm=[2, 0, 3, 1]))
    scale = attributes["scale"]
    scores = op(
        "Mul", scores, op("Reciprocal", op("Sqrt", op.cast(key_size, FLOAT))) if scale is None else float(scale)
    )
    if softcap := float(attributes.get("softcap") or 0):
        scores = op("Mul", op("Tanh", op("Div", scores, softcap)), softcap)
    scores = op("Where", op("Unsqueeze", step.visible(attributes["causal"], tree_mask), [1]), scores, -np.inf)

    sinks = None
    if attributes.get("sinks"):
        sinks = op.reshape(op.constant(np.array(attributes["sinks"], np.float32)), kv_heads, 1, group, 1)
        sinks = op("Where", op("Unsqueeze", step.is_real, [2]), sinks, -np.inf)
    weights, total, lse = _softmax_terms(op, scores, sinks)
    dtype = ir.DataType.from_numpy(call.outputs[0].dtype)
    if dtype != FLOAT:
        weights.type = ir.TensorType(FLOAT)  # metadata is saved with a value's type
        weights.metadata_props[BASELINE_TYPE_KEY] = dtype.name
    output = matmul_own_sequence(weights, op("Transpose", values, perm=[2, 0, 1, 3]))
    output = by_token(op("Where", op("Equal", total, 0.0), 0.0, op("Div", output, total)), op.size(values, 3))
    output = op.cast(output, dtype, FLOAT)
    return [output, by_token(lse)] if attributes["return_lse"] else [output]


def _softmax_terms(op: Builder, scores: ir.Value, sinks: ir.Value | None) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return a softmax's numerators, denominator and lse. ONNX's Softmax has no sinks, and is NaN for a masked row."""
    shift = op("ReduceMax", scores, [3])
    if sinks is not None:
        shift = op("Max", shift, sinks)
    shift = op("Where", op("Equal", shift, -np.inf), 0.0, shift)
    weights = op("Exp", op("Sub", scores, shift))
    total = op("ReduceSum", weights, [3])
    if sinks is not None:
        total = op("Add", total, op("Exp", op("Sub", sinks, shift)))
    return weights, total, op("Add", shift, op("Log", total))
