"""Dropping nodes that only move or rename data. Each costs a few microseconds, and a layer has dozens."""

import onnx_ir as ir

from kvplug.graph.nodes import Builder
from kvplug.graph.passes.fusion.patterns import RESHAPES, Op, each, stand_in


def drop_idle_casts(op: Builder) -> None:
    """Upcasting leaves them."""
    for node, cast in each(op.graph, "Cast"):
        if cast.is_float and cast.inputs[0].is_float:
            _bypass(node, cast.inputs[0])


def cancel_transposes(op: Builder) -> None:
    for node, outer in each(op.graph, "Transpose"):
        if (inner := outer.inputs[0]).kind == "Transpose":
            first, second = inner.attribute("perm"), outer.attribute("perm")
            if first and second and [first[axis] for axis in second] == sorted(first):
                _bypass(node, inner.inputs[0])


def join_reshapes(op: Builder) -> None:
    for node, last in each(op.graph, *RESHAPES):
        wanted = [size if isinstance(size, int) else -1 for size in last.shape]
        if wanted and wanted.count(-1) <= 1 and all(wanted) and last.inputs[0].kind in RESHAPES:
            with op.before(node):
                stand_in(last, op("Reshape", last.unshaped.value, wanted))


def _bypass(node: ir.Node, source: Op) -> None:
    if not node.outputs[0].is_graph_output() and node.graph is not None:
        node.outputs[0].replace_all_uses_with(source.value)
        node.graph.remove(node, safe=True)
