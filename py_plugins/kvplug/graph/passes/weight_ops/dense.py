"""Matmuls and embeddings whose weights are quantised or under a Cast, as WeightMatMul and WeightRows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.graph.passes.fusion.patterns import Expr
from kvplug.graph.passes.weight_ops.matrices import add_node, is_narrow
from kvplug.graph.toolkit import (
    INT64,
    Builder,
    Weight,
    attribute,
    kind,
    matmul_weight,
    operand,
    optional,
    stored_weight,
    tensor_of,
)
from kvplug.ops.fused.weight_matmul import MAX_TYPES


def read_stored_weights(model: ir.Model) -> None:
    """Replace the nodes, in place. It comes after the fusions, which know the standard ops alone."""
    op = Builder(model.graph)
    for node in list(model.graph):
        if (matrix := matmul_weight(node)) and is_narrow(matrix):
            op.substitute(node, partial(_matmul, op, node, matrix))
        elif (table := _table(node)) and is_narrow(table):
            op.substitute(node, partial(_rows, op, node, table))
    RemoveUnusedNodesPass()(model)


def pair_gates(model: ir.Model) -> None:
    """Make a gated MLP's two projections one node and a Split, which a later fusion takes into its SwiGLU."""
    op = Builder(model.graph)
    for gate in [node for node in model.graph if kind(node) == "MatMul"]:
        result = gate.outputs[0]
        rows = operand(gate, 0)
        pair = [node for node in rows.consumers() if kind(node) == "MatMul"]
        if len(pair) != 2 or "Sigmoid" not in map(kind, result.consumers()) or not result.shape:
            continue
        up = pair[1 - pair.index(gate)]
        if not isinstance(width := result.shape[-1], int):
            continue
        with op.after(rows):
            if (both := shared_matmul(op, [gate, up], [width, width])) is None:
                continue
            halves = op.many("Split", 2, _reshaped(op, both, rows, -1, 2 * width), [width, width], axis=-1)
        for node, half in zip((gate, up), halves, strict=True):
            Expr(node.outputs[0]).replace_with(half)
    RemoveUnusedNodesPass()(model)


def shared_matmul(op: Builder, matmuls: Sequence[ir.Node | None], widths: Sequence[int]) -> ir.Value | None:
    """Add one node that has the columns of all these matmuls, as `[tokens, sum(widths)]`, if one can."""
    nodes = [node for node in matmuls if node is not None and kind(node) == "MatMul"]
    weights = [weight for node in nodes if (weight := matmul_weight(node)) and is_narrow(weight)]
    if [weight.shape[1] for weight in weights] != list(widths) or len({node.inputs[0] for node in nodes}) > 1:
        return None
    types = {tensor_of(weight.data).dtype for weight in weights}
    if len(types) > MAX_TYPES or len({*map(_shared_form, weights)}) > 1:
        return None
    return _product(op, operand(nodes[0], 0), weights)


def _shared_form(weight: Weight) -> object:
    return weight.transposed, weight.zero_points is None, weight.scales and tensor_of(weight.scales).dtype


def _table(node: ir.Node) -> Weight | None:
    """Return the table of a Gather, as a tied LM head sees it."""
    table = stored_weight(optional(node, 0)) if kind(node) == "Gather" and not attribute(node, "axis", 0) else None
    return replace(table, transposed=True) if table and not table.transposed else None


def _matmul(op: Builder, node: ir.Node, matrix: Weight) -> list[ir.Value]:
    rows = operand(node, 0)
    result = _product(op, rows, [matrix])
    if (bias := optional(node, 2)) is not None:
        result = op("Add", result, bias)
    if kind(node) == "MatMul" and _rank(rows) != 2:
        result = _reshaped(op, result, rows, -1, matrix.shape[1])
    return [_like(node.outputs[0], result, matrix.dtype)]


def _rows(op: Builder, node: ir.Node, table: Weight) -> list[ir.Value]:
    size, table_rows = table.shape
    indices = operand(node, 1)
    flat = op.cast(indices if _rank(indices) == 1 else op("Reshape", indices, [-1]), INT64, indices.dtype)
    like = np.zeros(1, table.dtype.numpy())
    result = add_node(op, "WeightRows", [flat, like], [table], table_rows=table_rows, size=size)
    result.shape = ir.Shape([None, size])
    if _rank(indices) != 1:
        result = _reshaped(op, result, indices, None, size)
    return [_like(node.outputs[0], result, table.dtype)]


def _product(op: Builder, rows: ir.Value, weights: Sequence[Weight]) -> ir.Value:
    first = weights[0]
    widths = [weight.shape[1] for weight in weights]
    if _rank(rows) != 2:
        rows = op("Reshape", rows, [-1, first.shape[0]])
    sizes = {"input_size": first.shape[0], "output_size": sum(widths)}
    sizes |= {f"output_size_{index}": width for index, width in enumerate(widths) if index}
    result = add_node(op, "WeightMatMul", [rows], weights, transposed=int(first.transposed), **sizes)
    result.shape = ir.Shape([None, sum(widths)])
    return result


def _reshaped(op: Builder, result: ir.Value, source: ir.Value, end: int | None, size: int) -> ir.Value:
    """Spread the tokens of `[tokens, size]` over the axes of `source` up to `end`."""
    sizes = [each if isinstance(each, int) else -1 for each in source.shape or ()][:end]
    if source.shape is not None and sizes.count(-1) <= 1 and all(sizes):
        return op("Reshape", result, [*sizes, size])
    return op.reshape(result, op("Shape", source, end=end), size)


def _like(old: ir.Value, new: ir.Value, dtype: ir.DataType) -> ir.Value:
    new.type = ir.TensorType(dtype)
    new.shape = old.shape or new.shape
    return new


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)
