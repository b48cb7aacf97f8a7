"""Giving an ONNX model to TensorRT's parser."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from kvplug.errors import KvplugError
from kvplug.ops import DOMAIN
from kvplug.ops.node_checks import check_nodes, walk
from kvplug.ops.schema import FUSED_DOMAIN
from kvplug.trt import library
from kvplug.trt.library import failure, product


class CheckedModel(NamedTuple):
    serialised: bytes
    path: str  # by which the parser finds external weights
    has_plugins: bool

    def parse(self, parser: Any) -> None:
        with _without_int64_reminders():
            is_parsed = parser.parse(self.serialised, self.path)
        if not is_parsed:
            errors = [parser.get_error(index).desc() for index in range(parser.num_errors)]
            raise failure(f"{product()} cannot parse the model", errors[0] if errors else "")


@contextmanager
def _without_int64_reminders() -> Iterator[None]:
    """Drop the warning that the parser gives for every int64 tensor. `Context.bind` checks each binding's type."""

    def is_kept(record: logging.LogRecord) -> bool:
        return "has Int64 binding" not in record.getMessage()

    log = logging.getLogger(library.__name__)
    log.addFilter(is_kept)
    try:
        yield
    finally:
        log.removeFilter(is_kept)


def check_model(model: Path | bytes, fuse: bool = False) -> CheckedModel:
    """Read and check a model. With `fuse`, each attention layer becomes one node."""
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
    has_plugins = any(node.domain in (DOMAIN, FUSED_DOMAIN) for node, _ in nodes)
    if fuse and has_plugins:
        serialised = _fused(serialised)
    return CheckedModel(serialised, "" if isinstance(model, bytes) else str(model), has_plugins)


def _fused(serialised: bytes) -> bytes:
    # These are imported here so that a host which only runs engines needs no onnx_ir.
    import onnx_ir as ir

    from kvplug.graph.passes.attention_layers import fuse_attention_layers

    model = ir.from_proto(onnx.load_from_string(serialised))
    fuse_attention_layers(model)
    return bytes(ir.to_proto(model).SerializeToString())
