"""Choosing the graph passes to apply when ONNX Runtime loads a model.

A rewritten model keeps the inputs, outputs and weight files of its source. onnx_ir and the passes are imported inside
the functions, so that only a model that needs a pass pays for that.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from kvplug.graph.metadata import EXPERTS_KEY, LOWERED_KEY, MAX_CONTEXT_KEY
from kvplug.ops.node_checks import check_nodes, walk

if TYPE_CHECKING:
    import onnx_ir as ir

    from kvplug.graph.passes.matmuls import Matrix


class Rewritten(NamedTuple):
    model: bytes
    matrices: dict[Matrix, bool]  # that its nodes name, each with whether it is multiplied
    was_bfloat16: bool


def for_cpu(model: ir.Model, fused: bool, threads: int | None = None, upcast: bool = False) -> Rewritten | None:
    """Route the model's experts and make it compute in float32, in place. Return None for a damaged model.

    With `fused` its small ops are fused, and with `threads` its products are kvplug's own, for that many threads.
    `upcast` is for a model whose matmuls do not show that it has 16-bit activations.
    """
    import onnx_ir as ir

    from kvplug.graph.passes import experts, fusion, matmuls
    from kvplug.graph.passes.upcast import half_types, upcast_activations

    if fusion.is_damaged(model):
        return None
    types = half_types(model)
    if types or upcast:
        upcast_activations(model)
    if fused:
        fusion.fuse_before_matmuls(model)
    matrices = matmuls.use_packed_matmuls(model, threads) if threads else {}
    if experts.picks(model.graph):
        experts.route_experts(model)
    if fused:
        fusion.fuse_after_matmuls(model)
    return Rewritten(bytes(ir.to_proto(model).SerializeToString()), matrices, upcast or ir.DataType.BFLOAT16 in types)


def load_checked(source: Path | bytes) -> onnx.ModelProto:
    """Read the graph and check kvplug's nodes. A damaged file or an .ort file is left for ONNX Runtime to read."""
    try:
        proto = onnx.load_from_string(source if isinstance(source, bytes) else source.read_bytes())
    except DecodeError:
        return onnx.ModelProto()
    check_nodes(walk(proto))
    return proto


def has_experts(proto: onnx.ModelProto) -> bool:
    return any(entry.key == EXPERTS_KEY for node in proto.graph.node for entry in node.metadata_props)


def is_fusable(proto: onnx.ModelProto) -> bool:
    """Return whether it is an export with external weights. A session keeps the bytes that it was made from."""
    keys = {entry.key for entry in proto.metadata_props}
    has_weight_files = any(tensor.external_data for tensor in proto.graph.initializer)
    return MAX_CONTEXT_KEY in keys and LOWERED_KEY not in keys and has_weight_files
