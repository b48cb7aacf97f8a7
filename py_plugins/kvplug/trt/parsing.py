"""Giving an ONNX model to TensorRT's parser."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from kvplug.cuda import driver
from kvplug.errors import KvplugError
from kvplug.graph.metadata import MAX_CONTEXT_KEY
from kvplug.ops import DOMAIN
from kvplug.ops.node_checks import check_nodes, walk
from kvplug.ops.schema import FUSED_DOMAIN
from kvplug.trt import library
from kvplug.trt.library import failure, is_rtx, product

NBITS_REMEDY = "To store its weights in a form that TensorRT takes, run: kvplug quantise FOLDER -o OUT --weights int4"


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


def check_model(
    model: Path | bytes, fuse: bool = False, first_pass: Callable[[onnx.ModelProto], None] | None = None
) -> CheckedModel:
    """Read and check a model, and apply the graph passes. With `fuse`, each attention layer becomes one node."""
    try:
        proto = onnx.load_from_string(serialised := model if isinstance(model, bytes) else model.read_bytes())
    except (OSError, DecodeError) as error:
        raise KvplugError(f"The model is not a readable ONNX file: {error}") from error
    nodes = list(walk(proto))
    for node, _ in nodes:
        if node.domain.startswith("com.microsoft"):
            remedy = f" {NBITS_REMEDY}" if node.op_type == "MatMulNBits" else ""
            raise KvplugError(
                f"Node '{node.name}' is {node.domain}'s {node.op_type}, which only ONNX Runtime has.{remedy}"
            )
    check_nodes(nodes)
    if first_pass:
        first_pass(proto)
        serialised = proto.SerializeToString()
    # The parser wants every output's type, and those that Polygraphy marks can have none.
    if not all(output.type.tensor_type.elem_type for output in proto.graph.output):
        proto = onnx.shape_inference.infer_shapes(proto)
        serialised = proto.SerializeToString()
    has_plugins = any(node.domain in (DOMAIN, FUSED_DOMAIN) for node, _ in nodes)
    if (fuse and has_plugins) or any(entry.key == MAX_CONTEXT_KEY for entry in proto.metadata_props):
        serialised = _after_passes(proto, Path() if isinstance(model, bytes) else model.parent, has_plugins, fuse)
    return CheckedModel(serialised, "" if isinstance(model, bytes) else str(model), has_plugins)


def _after_passes(proto: onnx.ModelProto, weights_folder: Path, has_plugins: bool, fuse: bool) -> bytes:
    # These are imported here so that a host which only runs engines needs no onnx_ir.
    import onnx_ir as ir

    from kvplug.graph.passes import attention_layers, fusion, tensorrt_weights, weight_ops

    model = ir.from_proto(proto)
    if fusion.is_damaged(model):
        return bytes(proto.SerializeToString())
    ir.external_data.set_base_dir(model.graph, weights_folder)
    if has_plugins:
        if fuse:
            attention_layers.fuse_attention_layers(model)
        weight_ops.group_experts(model)
        weight_ops.read_stored_weights(model)
    tensorrt_weights.fit_weights(model, None if is_rtx() else _architecture)
    return bytes(ir.to_proto(model).SerializeToString())


def _architecture() -> int:
    return driver.device_facts(driver.default_device()).architecture
