"""ONNX Runtime's `RotaryEmbedding`, in standard ops."""

from collections.abc import Sequence

import onnx_ir as ir

from kvplug.graph.builder import Builder
from kvplug.graph.nodes import Refusal, attribute, check_supported, operand
from kvplug.graph.op_tables import ROTARY
from kvplug_export.rewriting.analysis import Trace
from kvplug_export.rewriting.layout import by_token


def rotate(
    op: Builder,
    rows: ir.Value,
    size: int,
    tables: Sequence[ir.Value],
    half: int,
    positions: ir.Value,
    interleaved: bool,
) -> ir.Value:
    """Rotate `rows` of `[tokens, heads, size]`, given tables of cosines and sines of `[positions, half]`."""
    column = op("Reshape", positions, [-1, 1])
    cos, sin = (op("Gather", table, column) for table in tables)
    spans = ((0, 2 * half, 2), (1, 2 * half, 2)) if interleaved else ((0, half, 1), (half, 2 * half, 1))
    first, second = (op("Slice", rows, [start], [end], [2], [step]) for start, end, step in spans)
    parts = [
        op("Sub", op("Mul", first, cos), op("Mul", second, sin)),
        op("Add", op("Mul", second, cos), op("Mul", first, sin)),
    ]
    if interleaved:
        parts = [op("Reshape", op("Concat", *(op("Unsqueeze", part, [3]) for part in parts), axis=3), [0, 0, -1])]
    if 2 * half < size:
        parts.append(op("Slice", rows, [2 * half], [size], [2]))
    return op("Concat", *parts, axis=2)


def _expand(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
    check_supported(node, {"interleaved", "num_heads", "rotary_embedding_dim", "scale", "is_packed_batching"}, range(4))
    rows, positions, *tables = (operand(node, index) for index in range(4))
    if trace.spec(positions).size != trace.tokens or attribute(node, "scale", 1) != 1:
        raise Refusal(node, "has a scale, or one position for the whole step.")
    shape = trace.shape(rows)
    width = trace.shape(tables[0])[1]
    half = attribute(node, "rotary_embedding_dim", 0) // 2 or width
    heads_first = len(shape) == 4
    heads = shape[1] if heads_first else attribute(node, "num_heads") or shape[2] // (2 * half)
    size = shape[3] if heads_first else shape[2] // heads
    if half < width:
        tables = [op("Slice", table, [0], [half], [1]) for table in tables]
    rows = by_token(op, rows, heads, size, heads_first)
    rows = rotate(op, rows, size, tables, half, positions, attribute(node, "interleaved"))
    if heads_first:
        return [op("Unsqueeze", op("Transpose", rows, perm=[1, 0, 2]), [0])]
    return [op("Reshape", rows, [1, -1, heads * size])]


EXPANSIONS = {ROTARY: _expand}
