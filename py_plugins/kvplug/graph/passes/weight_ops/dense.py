"""Matmuls and embeddings whose weights are quantised or under a Cast, as WeightMatMul and WeightRows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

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
        result = _reshaped(op, result, node.outputs[0], rows, kept_axes=-1, size=matrix.shape[1])
    return [_like(node.outputs[0], result, matrix.dtype)]


def _rows(op: Builder, node: ir.Node, table: Weight) -> list[ir.Value]:
    size, table_rows = table.shape
    indices = operand(node, 1)
    flat = op.cast(indices if _rank(indices) == 1 else op("Reshape", indices, [-1]), INT64, indices.dtype)
    like = np.zeros(1, table.dtype.numpy())
    result = add_node(op, "WeightRows", [flat, like], [table], table_rows=table_rows, size=size)
    result.shape = ir.Shape([None, size])
    if _rank(indices) != 1:
        result = _reshaped(op, result, node.outputs[0], indices, kept_axes=None, size=size)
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


def _reshaped(
    op: Builder, result: ir.Value, old: ir.Value, source: ir.Value, kept_axes: int | None, size: int
) -> ir.Value:
    """Give `[tokens, size]` the shape of `old`, whose other axes are those of `source` up to `kept_axes`."""
    sizes = [each if isinstance(each, int) else -1 for each in old.shape or ()]
    if sizes and sizes.count(-1) <= 1 and all(sizes):
        return op("Reshape", result, sizes)
    return op.reshape(result, op("Shape", source, end=kept_axes), size)


def _like(old: ir.Value, new: ir.Value, dtype: ir.DataType) -> ir.Value:
    new.type = ir.TensorType(dtype)
    new.shape = old.shape or new.shape
    return new


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)
