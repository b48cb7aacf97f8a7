"""Dropping nodes that only move or rename data. Each costs a few microseconds, and a layer has dozens."""

import onnx_ir as ir

from kvplug.graph.passes.fusion.patterns import Expr, find
from kvplug.graph.toolkit import RESHAPES, Builder


def drop_identity_casts(op: Builder) -> None:
    """Drop the casts from float32 to float32 that upcasting leaves."""
    for cast in find(op.graph, "Cast"):
        if cast.is_float and cast.inputs[0].is_float:
            bypass(op.graph, cast, cast.inputs[0])


def cancel_transposes(op: Builder) -> None:
    """Drop each Transpose that undoes the one before it."""
    for outer in find(op.graph, "Transpose"):
        if (inner := outer.inputs[0]).kind == "Transpose":
            first, second = inner.attribute("perm"), outer.attribute("perm")
            if first and second and [first[axis] for axis in second] == sorted(first):
                bypass(op.graph, outer, inner.inputs[0])


def expand_shared_rows(op: Builder) -> None:
    """Give each matrix of a stacked weight its own copy of the rows that all of them multiply, as in MLA.

    For that broadcast the CUDA provider would upload tables of pointers on every run, which no graph can capture.
    """
    for matmul in find(op.graph, "MatMul"):
        rows, weight = matmul.inputs
        if len(rows.shape) == 2 and len(weight.shape) == 3 and weight.value.is_initializer():
            with op.before(matmul.node):
                matmul.node.replace_input_with(0, op("Expand", rows.value, [weight.shape[0], 1, 1]))


def merge_reshapes(op: Builder) -> None:
    """Replace each run of reshapes with one Reshape, if at most one of its sizes is dynamic."""
    for last in find(op.graph, *RESHAPES):
        shape = [size if isinstance(size, int) else -1 for size in last.shape]
        if shape and shape.count(-1) <= 1 and all(shape) and last.inputs[0].kind in RESHAPES:
            with op.before(last.node):
                last.replace_with(op("Reshape", last.before_reshapes.value, shape))


def bypass(graph: ir.Graph, result: Expr, source: Expr) -> None:
    """Give the readers of `result` its `source` instead, and remove its node, unless it is an output of the graph."""
    if not result.value.is_graph_output():
        result.value.replace_all_uses_with(source.value)
        graph.remove(result.node, safe=True)
