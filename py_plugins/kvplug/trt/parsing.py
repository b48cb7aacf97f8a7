"""Giving an ONNX model to TensorRT's parser."""

from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from kvplug.errors import KvplugError
from kvplug.ops import DOMAIN
from kvplug.ops.node_checks import check_nodes, walk
from kvplug.trt.library import failure, product


class CheckedModel(NamedTuple):
    serialised: bytes
    path: str  # by which the parser finds external weights
    has_plugins: bool

    def parse(self, parser: Any) -> None:
        if not parser.parse(self.serialised, self.path):
            errors = [parser.get_error(index).desc() for index in range(parser.num_errors)]
            raise failure(f"{product()} cannot parse the model", errors[0] if errors else "")


def check_model(model: Path | bytes) -> CheckedModel:
    try:
        proto = onnx.load_from_string(serialised := model if isinstance(model, bytes) else model.read_bytes())
    except (OSError, DecodeError) as error:
        raise KvplugError(f"The model is not a readable ONNX file: {error}") from error
    nodes = list(walk(proto))
    for node, _ in nodes:
        if node.domain.startswith("com.microsoft"):
            raise KvplugError(f"Node '{node.name}' is {node.domain}'s {node.op_type}, which only ONNX Runtime has.")
    check_nodes(nodes)
    # The parser wants every output's type, and those that Polygraphy marks can have none.
    if not all(output.type.tensor_type.elem_type for output in proto.graph.output):
        serialised = onnx.shape_inference.infer_shapes(proto).SerializeToString()
    return CheckedModel(
        serialised,
        path="" if isinstance(model, bytes) else str(model),
        has_plugins=any(node.domain == DOMAIN for node, _ in nodes),
    )
