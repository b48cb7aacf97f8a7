"""ONNX Runtime's rotary embeddings, in standard ops."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from kvplug.graph.toolkit import ROTARY, Builder, Refusal, attribute, check_supported, kind, operand, producer_of
from kvplug_export.rewriting.analysis import Origin, Steps
from kvplug_export.rewriting.subgraphs import rotate

ATTRIBUTES = {"interleaved", "num_heads", "rotary_embedding_dim", "scale", "is_packed_batching"}


def expand(op: Builder, node: ir.Node, steps: Steps) -> list[ir.Value]:
    check_supported(node, ATTRIBUTES | {"mrope_section", "mrope_layout"}, range(4))
    trace = steps.first
    source, positions, *tables = (operand(node, index) for index in range(4))
    if kind(node) != ROTARY:
        positions = _text_positions(op, node, positions, steps)
    if trace.spec(positions).size != trace.tokens or attribute(node, "scale", 1) != 1:
        raise Refusal(node, "has a scale, or one position for the whole step.")
    shape = trace.shape(source)
    width = trace.shape(tables[0])[1]
    half = attribute(node, "rotary_embedding_dim", 0) // 2 or width
    heads_first = len(shape) == 4
    heads = shape[1] if heads_first else attribute(node, "num_heads") or shape[2] // (2 * half)
    size = shape[3] if heads_first else shape[2] // heads

    if own := own_rows(tables, positions, steps):
        angles = [op("Unsqueeze", rows, [1]) for rows in own]
    else:
        column = op("Reshape", positions, [-1, 1])
        angles = [op("Gather", table, column) for table in tables]
    if half < width:
        angles = [op("Slice", rows, [0], [half], [2]) for rows in angles]
    if heads_first:
        source = op("Transpose", source, perm=[0, 2, 1, 3])
    rotated = rotate(op, op("Reshape", source, [-1, heads, size]), size, angles, half, attribute(node, "interleaved"))
    result = op("Reshape", rotated, op("Shape", source))
    return [op("Transpose", result, perm=[0, 2, 1, 3]) if heads_first else result]


def own_rows(tables: Sequence[ir.Value], indices: ir.Value | None, steps: Steps) -> list[ir.Value]:
    """Return the cosines and sines as `[tokens, half]` if the tables are made for the step, and otherwise nothing.

    transformers computes a row for each token, may pad those, and gives the op the tokens' rows as their positions.
    """
    if indices is None or any(steps.origin(value) != Origin.STEP for value in (*tables, indices)):
        return []
    rows = [_unpadded(table) for table in tables]
    for trace in steps.all:
        has_a_row_each = all(trace.shape(value)[0] == trace.tokens for value in rows)
        if not has_a_row_each or not np.array_equal(trace.array(indices).ravel(), np.arange(trace.tokens)):
            return []
    return rows


def _unpadded(table: ir.Value) -> ir.Value:
    if kind(table.producer()) == "Concat" and attribute(producer_of(table), "axis") == 0:
        return operand(producer_of(table), 0)
    return table


def _text_positions(op: Builder, node: ir.Node, streams: ir.Value, steps: Steps) -> ir.Value:
    """Return one of a multimodal embedding's three streams of positions, which for text are the same."""
    if steps.origin(streams) == Origin.TOKENS or any(
        (trace.array(streams) != trace.array(streams)[0]).any() for trace in steps.all
    ):
        raise Refusal(node, "rotates by three positions that differ, which text alone does not have.")
    return op("Gather", streams, 0)
