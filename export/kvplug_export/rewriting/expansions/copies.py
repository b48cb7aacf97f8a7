"""Removing the nodes that change nothing, or take only a type from an input, since they hide how values connect."""

from functools import partial

import onnx_ir as ir

from kvplug.graph.toolkit import Builder, constant_of, kind, operand, present
from kvplug_export.rewriting.analysis import Trace


def drop_copies(op: Builder) -> None:
    for node in op.graph:
        if kind(node) not in ("Identity", "Dropout", "Concat") or node.outputs[0].is_graph_output():
            continue
        # A cache that starts empty leaves Concat(empty, past).
        sources = [value for value in present(node.inputs) if not _is_empty(value)]
        if kind(node) != "Concat" or len(sources) == 1:
            op.substitute(node, partial(list, sources[:1] or node.inputs[:1]))


def _is_empty(value: ir.Value) -> bool:
    return (tensor := constant_of(value)) is not None and tensor.size == 0


def cast_like(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
    return [op("Cast", operand(node, 0), to=trace.spec(operand(node, 1)).dtype)]
