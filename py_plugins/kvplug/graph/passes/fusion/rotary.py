"""Fusing the slices and multiplications of a rotary embedding into one `RotaryEmbedding`.

That op looks its angles up in tables. Here the tables are the step's own cosines and sines, with a row for each token,
so whatever the model does to its angles still applies.
"""

from functools import cache, partial

import onnx_ir as ir

from kvplug.graph.passes.fusion.patterns import Expr, find
from kvplug.graph.toolkit import ROTARY, Builder

SWAP = [0, 2, 1, 3]  # heads and tokens
MADE_HERE = "kvplug.rotation"  # a node of the file's own may have any attributes and tables


def fuse_rotary_embeddings(op: Builder) -> None:
    tables = cache(partial(_tables, op))  # layers share them
    for result in find(op.graph, "Add"):
        match result.shape, _match_rotation(result):
            case [1, int(heads), str(tokens), int(size)], (rows, cos, sin) if (
                rows.shape == result.shape and cos.shape == sin.shape == [1, 1, tokens, size] and rows.is_float
            ):
                with op.before(result.node):
                    # Each token is a sequence of its own, so that the tokens come first, as our ops want them.
                    by_token = op("Reshape", op("Transpose", rows.value, perm=SWAP), [-1, 1, heads * size])
                    rotated = op(ROTARY, by_token, *tables(cos, sin, size // 2))
                    Expr(rotated).node.meta[MADE_HERE] = True
                    result.replace_with(op("Transpose", op("Reshape", rotated, [1, -1, heads, size]), perm=SWAP))


def fused_rotation(result: Expr, size: int) -> list[Expr]:
    """Return the rows, cosines and sines of a node that `fuse_rotary_embeddings` made for heads of this size."""
    match result:
        case Expr("com.microsoft.RotaryEmbedding", [rows, _, cos, sin]):
            if MADE_HERE in result.node.meta and cos.inputs[1].content == [-1, size / 2]:
                return [rows, cos, sin]
    return []


def _tables(op: Builder, cos: Expr, sin: Expr, half: int) -> list[ir.Value]:
    """Return RotaryEmbedding's other inputs: each token's row number, and the two tables."""
    tables = [op("Reshape", op("Slice", table.value, [0], [half], [3]), [-1, half]) for table in (cos, sin)]
    return [op("Unsqueeze", op.arange(op.size(tables[0], 0)), [1]), *tables]


def _match_rotation(result: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Match `rows * cos + rotate_half(rows) * sin`, and return the rows, the cosines and the sines."""
    match result.inputs:
        case [Expr("Mul", [rows, cos]), Expr("Mul", [Expr("Concat", [Expr("Neg", [second]), first]) as turned, sin])]:
            if turned.is_on_last_axis and _are_halves(first, second, rows) and _repeats(cos) and _repeats(sin):
                return rows, cos, sin
    return None


def _are_halves(first: Expr, second: Expr, rows: Expr) -> bool:
    match rows.shape:
        case [_, _, _, int(size)] if size % 2 == 0:
            half = size // 2
            return _columns(first, rows, size) == range(half) and _columns(second, rows, size) == range(half, size)
    return False


def _columns(part: Expr, rows: Expr, size: int) -> range | None:
    """Return the columns of `rows` that `part` holds, if it is a slice of them."""
    match part:
        case Expr(
            "Slice", [whole, Expr(content=[start]), Expr(content=[end]), Expr(content=[3 | -1]), Expr(content=[step])]
        ):
            return range(size)[start:end:step] if whole == rows else None
    return None


def _repeats(table: Expr) -> bool:
    """Return whether the second half of its last axis equals the first."""
    match table:
        case Expr("Concat", [first, second]):
            return first == second and table.is_on_last_axis
        case Expr("Unsqueeze", [inner, Expr(content=[0 | 1])]):
            return len(inner.shape) > 1 and _repeats(inner)
        case Expr("Cos" | "Sin" | "Cast" | "Mul" | "Where", inputs):
            return all(_repeats(part) or part.shape[-1:] == [1] or isinstance(part.content, float) for part in inputs)
    return False
