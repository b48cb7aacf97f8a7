"""XQAAttention as Gather, MatMul and a masked softmax.

Every token is multiplied with every sequence, and keeps its own product. That wastes work in a batch, but the
shapes stay independent of the lengths, and one sequence's NaN cannot reach another.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from kvplug.ops.schema import Call
from kvplug_export.lowering.pieces import (
    FLOAT,
    INT64,
    NEGATIVE_INFINITY,
    Builder,
    cast,
    count_to,
    flat_cache,
    per_head,
    reshape,
    size_of,
    token_rows,
)
from kvplug_export.lowering.visibility import StepLayout

# On the attention weights. They are float32 here, but a plain 16-bit attention rounds them to the type named.
PLAIN_TYPE_KEY = "kvplug.plain_type"


def lower(
    op: Builder,
    call: Call,
    query: ir.Value,
    key_cache: ir.Value,
    value_cache: ir.Value,
    block_table: ir.Value,
    seq_lens: ir.Value,
    cu_seqlens_q: ir.Value,
    tree_mask: ir.Value | None = None,
) -> list[ir.Value]:
    given = call.attributes
    tokens, batch = size_of(op, query, 0), size_of(op, seq_lens, 0)
    block_size, kv_heads, key_size = (size_of(op, key_cache, axis) for axis in (1, 2, 3))
    heads = op.Constant(value_ints=[given["num_heads"]]) if given["q_strides"] else size_of(op, query, 1)
    group, room = op.Div(heads, kv_heads), op.Mul(size_of(op, block_table, 1), block_size)
    step = StepLayout(op, tokens, room, seq_lens, cu_seqlens_q)

    live = step.live(given["window"])
    blocks = op.Gather(cast(op, block_table, INT64), op.Div(step.positions, block_size), axis=1)
    slots = op.Where(live, op.Add(op.Mul(blocks, block_size), op.Mod(step.positions, block_size)), 0)

    def gathered(cache: ir.Value, scales: Sequence[float]) -> Any:
        """`[batch, room, kv_heads, size]`. Unused rows become 0: a zero weight would not stop their NaN."""
        flat = flat_cache(op, cache, ir.DataType.from_numpy(call.inputs["key_cache"].dtype))
        rows = op.Where(op.Unsqueeze(live, [2, 3]), cast(op, op.Gather(flat, slots), FLOAT), 0.0)
        return rows if set(scales) == {1} else op.Mul(rows, per_head(op, scales))

    def times_own_sequence(rows: ir.Value, matrices: ir.Value) -> Any:
        """`[kv_heads, tokens, group, m]` times `[kv_heads, batch, m, n]` gives `[kv_heads, tokens, group, n]`."""
        products = op.MatMul(reshape(op, rows, kv_heads, 1, op.Mul(tokens, group), size_of(op, matrices, 2)), matrices)
        products = reshape(op, products, kv_heads, op.Mul(batch, tokens), group, size_of(op, matrices, 3))
        return op.Gather(products, op.Add(op.Mul(step.owner, tokens), count_to(op, tokens)), axis=1)

    def by_token(rows: ir.Value, *size: ir.Value) -> Any:
        return reshape(op, op.Transpose(rows, perm=[1, 0, 2, 3]), tokens, heads, *size)

    queries = token_rows(op, query, heads, key_size, given["q_strides"], given["q_offset"])
    queries = op.Transpose(reshape(op, queries, tokens, kv_heads, group, key_size), perm=[1, 0, 2, 3])
    scores = times_own_sequence(queries, op.Transpose(gathered(key_cache, given["k_scales"]), perm=[2, 0, 3, 1]))
    scale = op.Reciprocal(op.Sqrt(op.Cast(key_size, to=FLOAT))) if given["scale"] is None else given["scale"]
    scores = op.Mul(scores, scale)
    if given["softcap"]:
        scores = op.Mul(op.Tanh(op.Div(scores, given["softcap"])), given["softcap"])
    visible = step.visible(given["causal"], given["window"], tree_mask)
    scores = op.Where(op.Unsqueeze(visible, [1]), scores, NEGATIVE_INFINITY)

    sinks = None
    if given["sinks"]:
        sinks = reshape(op, op.Constant(value_floats=list(given["sinks"])), kv_heads, 1, group, 1)
        sinks = op.Where(op.Unsqueeze(step.is_real, [2]), sinks, NEGATIVE_INFINITY)
    weights, total, lse = _softmax_terms(op, scores, sinks)
    dtype = ir.DataType.from_numpy(call.outputs[0].dtype)
    if dtype != FLOAT:
        weights.metadata_props[PLAIN_TYPE_KEY] = dtype.name
    output = times_own_sequence(weights, op.Transpose(gathered(value_cache, given["v_scales"]), perm=[2, 0, 1, 3]))
    output = by_token(op.Where(op.Equal(total, 0.0), 0.0, op.Div(output, total)), size_of(op, value_cache, 3))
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
