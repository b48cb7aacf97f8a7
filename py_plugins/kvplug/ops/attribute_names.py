"""Runtimes hand an op only the attributes that it asks for, so a misspelt one would be dropped in silence."""

from collections.abc import Iterable, Iterator

import onnx

from kvplug.ops import DOMAIN, find_op
from kvplug.ops.checks import check_attribute_names, naming


def walk(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the graph, its subgraphs and the model's functions."""
    for body in (model.graph, *model.functions):
        yield from _with_subgraphs(body.node)


def check_nodes(nodes: Iterable[onnx.NodeProto]) -> None:
    for node in nodes:
        if node.domain == DOMAIN:
            with naming(op := find_op(node.op_type)):
                check_attribute_names(op, [attribute.name for attribute in node.attribute])


def _with_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_subgraphs(attribute.g.node)
