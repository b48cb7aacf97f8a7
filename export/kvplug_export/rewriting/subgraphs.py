"""Small subgraphs of standard ops that both the expansions and the attention readers build."""

from collections.abc import Sequence

import onnx_ir as ir

from kvplug.graph.toolkit import Builder


def by_token(op: Builder, value: ir.Value, heads: int, size: int, heads_first: bool = False) -> ir.Value:
    """Return one sequence's queries, keys or values as `[tokens, heads, size]`."""
    if heads_first:
        return op("Transpose", op("Reshape", value, [heads, -1, size]), perm=[1, 0, 2])
    return op("Reshape", value, [-1, heads, size])


def rms_norm(
    op: Builder,
    rows: ir.Value,
    dtype: ir.DataType,
    weight: ir.Value,
    result: ir.DataType,
    epsilon: float,
    axes: int = 1,
) -> ir.Value:
    """Add an RMS norm over the last `axes` of rows of type `dtype`. It is computed in float32, and cast to `result`."""
    rows = op.cast(rows, ir.DataType.FLOAT, dtype)
    mean = op("ReduceMean", op("Pow", rows, 2.0), list(range(-axes, 0)))
    return op("Mul", op.cast(op("Div", rows, op("Sqrt", op("Add", mean, epsilon))), result, ir.DataType.FLOAT), weight)


def rotate(
    op: Builder, rows: ir.Value, size: int, angles: Sequence[ir.Value], half: int, interleaved: bool
) -> ir.Value:
    """Rotate `rows` of `[tokens, heads, size]`, given cosines and sines of `[tokens, 1, half]`."""
    cos, sin = angles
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
