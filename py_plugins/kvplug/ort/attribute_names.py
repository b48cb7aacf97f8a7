"""ONNX Runtime hands an op only the attributes that it asks for, so a misspelt one would be dropped in silence."""

from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from kvplug.ops import DOMAIN, find_op
from kvplug.ops.checks import check_attribute_names, naming


def check_model_attributes(model: Path | bytes) -> None:
    try:
        proto = onnx.load_from_string(model if isinstance(model, bytes) else model.read_bytes())
    except DecodeError:
        return  # ONNX Runtime's own format, or a damaged file, which it will report
    for body in (proto.graph, *proto.functions):
        _check_nodes(body.node)


def _check_nodes(nodes: Iterable[onnx.NodeProto]) -> None:
    for node in nodes:
        if node.domain == DOMAIN:
            with naming(op := find_op(node.op_type)):
                check_attribute_names(op, [attribute.name for attribute in node.attribute])
        for attribute in node.attribute:
            _check_nodes(attribute.g.node)
