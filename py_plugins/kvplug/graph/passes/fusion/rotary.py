"""The slices and products of a rotary embedding become one `RotaryEmbedding`.

That looks its angles up in tables. Here the tables are the step's own cosines and sines, with a row for each token, so
whatever the model does to its angles still applies.
"""

from functools import cache, partial

import onnx_ir as ir

from kvplug.graph.nodes import MICROSOFT, Builder
from kvplug.graph.passes.fusion.patterns import Op, each, stand_in

ROTARY = MICROSOFT + "RotaryEmbedding"
SWAP = [0, 2, 1, 3]  # heads and tokens


def fuse_rotations(op: Builder) -> None:
    tables = cache(partial(_tables, op))
    for node, result in each(op.graph, "Add"):
        match result.shape, _rotation(result):
            case [1, int(heads), str(tokens), int(size)], (rows, cos, sin) if (
                rows.shape == result.shape and cos.shape == sin.shape == [1, 1, tokens, size] and rows.is_float
            ):
                with op.before(node):
                    # Each token is a sequence of its own, so that the tokens come first, as our ops want them.
                    by_token = op("Reshape", op("Transpose", rows.value, perm=SWAP), [-1, 1, heads * size])
                    rotated = op(ROTARY, by_token, *tables(cos, sin, size // 2))
                    stand_in(result, op("Transpose", op("Reshape", rotated, [1, -1, heads, size]), perm=SWAP))


def _tables(op: Builder, cos: Op, sin: Op, half: int) -> list[ir.Value]:
    """Each token's row, and the two tables."""
    tables = [op("Reshape", op("Slice", table.value, [0], [half], [3]), [-1, half]) for table in (cos, sin)]
    tokens = op("Squeeze", op("Shape", tables[0], end=1))
    return [op("Unsqueeze", op("Range", 0, tokens, 1), [1]), *tables]


def _rotation(result: Op) -> tuple[Op, Op, Op] | None:
    """The rows, the cosines and the sines."""
    match result.inputs:
        case [Op("Mul", [rows, cos]), Op("Mul", [Op("Concat", [Op("Neg", [second]), first]) as turned, sin])]:
            if turned.is_on_last_axis and _are_halves(first, second, rows) and _repeats(cos) and _repeats(sin):
                return rows, cos, sin
    return None


def _are_halves(first: Op, second: Op, rows: Op) -> bool:
    match rows.shape:
        case [_, _, _, int(size)] if size % 2 == 0:
            return [_columns(part, rows, size) for part in (first, second)] == [
                range(size // 2),
                range(size // 2, size),
            ]
    return False


def _columns(part: Op, rows: Op, size: int) -> range | None:
    match part:
        case Op("Slice", [whole, Op(content=[start]), Op(content=[end]), Op(content=[3 | -1]), Op(content=[step])]):
            return range(size)[start:end:step] if whole == rows else None
    return None


def _repeats(table: Op) -> bool:
    """Whether the second half of its last axis is the first again."""
    match table:
        case Op("Concat", [first, second]):
            return first == second and table.is_on_last_axis
        case Op("Unsqueeze", [inner, Op(content=[0 | 1])]):
            return len(inner.shape) > 1 and _repeats(inner)
        case Op("Cos" | "Sin" | "Cast" | "Mul" | "Where", inputs):
            return all(_repeats(part) or part.shape[-1:] == [1] or isinstance(part.content, float) for part in inputs)
    return False
