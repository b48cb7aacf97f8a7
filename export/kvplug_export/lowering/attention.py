"""The body of each attention op: MatMul and a masked softmax, in float32.

Every token is multiplied with every sequence, and keeps its own product. That wastes work in a batch, but the
shapes stay independent of the lengths, and one sequence's NaN cannot reach another.
"""

from typing import Any

import onnx_ir as ir

from kvplug.ops.schema import Call
from kvplug_export.lowering.pieces import FLOAT, NEGATIVE_INFINITY, Builder, cast, count_to, reshape, size_of
from kvplug_export.lowering.visibility import StepLayout

# On the attention weights. They are float32 here, but a plain 16-bit attention rounds them to the type named.
PLAIN_TYPE_KEY = "kvplug.plain_type"


def attend(
    op: Builder,
    call: Call,
    step: StepLayout,
    queries: ir.Value,
    keys: ir.Value,
    values: ir.Value,
    tree_mask: ir.Value | None = None,
) -> list[ir.Value]:
    """The op's outputs, from `[tokens, heads, size]` queries, and `[batch, room, kv_heads, size]` keys and values."""
    given = call.attributes
    tokens, heads, key_size = (size_of(op, queries, axis) for axis in range(3))
    batch, kv_heads = size_of(op, keys, 0), size_of(op, keys, 2)
    group = op.Div(heads, kv_heads)

    def times_own_sequence(rows: ir.Value, matrices: ir.Value) -> Any:
        """`[kv_heads, tokens, group, m]` times `[kv_heads, batch, m, n]` gives `[kv_heads, tokens, group, n]`."""
        products = op.MatMul(reshape(op, rows, kv_heads, 1, op.Mul(tokens, group), size_of(op, matrices, 2)), matrices)
        products = reshape(op, products, kv_heads, op.Mul(batch, tokens), group, size_of(op, matrices, 3))
        return op.Gather(products, op.Add(op.Mul(step.owner, tokens), count_to(op, tokens)), axis=1)

    def by_token(rows: ir.Value, *size: ir.Value) -> Any:
        return reshape(op, op.Transpose(rows, perm=[1, 0, 2, 3]), tokens, heads, *size)

    grouped = op.Transpose(reshape(op, queries, tokens, kv_heads, group, key_size), perm=[1, 0, 2, 3])
    scores = times_own_sequence(grouped, op.Transpose(keys, perm=[2, 0, 3, 1]))
    scale = op.Reciprocal(op.Sqrt(op.Cast(key_size, to=FLOAT))) if given["scale"] is None else given["scale"]
    scores = op.Mul(scores, scale)
    if softcap := given.get("softcap"):
        scores = op.Mul(op.Tanh(op.Div(scores, softcap)), softcap)
    visible = step.visible(given["causal"], tree_mask)
    scores = op.Where(op.Unsqueeze(visible, [1]), scores, NEGATIVE_INFINITY)

    sinks = None
    if given.get("sinks"):
        sinks = reshape(op, op.Constant(value_floats=list(given["sinks"])), kv_heads, 1, group, 1)
        sinks = op.Where(op.Unsqueeze(step.is_real, [2]), sinks, NEGATIVE_INFINITY)
    weights, total, lse = _softmax_terms(op, scores, sinks)
    dtype = ir.DataType.from_numpy(call.outputs[0].dtype)
    if dtype != FLOAT:
        weights.metadata_props[PLAIN_TYPE_KEY] = dtype.name
    output = times_own_sequence(weights, op.Transpose(values, perm=[2, 0, 1, 3]))
    output = by_token(op.Where(op.Equal(total, 0.0), 0.0, op.Div(output, total)), size_of(op, values, 3))
    output = cast(op, output, dtype)
    return [output, by_token(lse)] if given["return_lse"] else [output]


def _softmax_terms(op: Builder, scores: ir.Value, sinks: ir.Value | None) -> tuple[Any, Any, Any]:
    """The numerators, the denominator and lse. Softmax has no sinks, and gives NaN for a row that is all -inf."""
    shift = op.ReduceMax(scores, [3])
    if sinks is not None:
        shift = op.Max(shift, sinks)
    shift = op.Where(op.Equal(shift, NEGATIVE_INFINITY), 0.0, shift)
    weights = op.Exp(op.Sub(scores, shift))
    total = op.ReduceSum(weights, [3])
    if sinks is not None:
        total = op.Add(total, op.Exp(op.Sub(sinks, shift)))
    return weights, total, op.Add(shift, op.Log(total))
