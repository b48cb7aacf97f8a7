"""What a model becomes for ONNX Runtime alone. It keeps its inputs, outputs and weight files.

onnx_ir is only imported for a model that needs it.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import onnx
from google.protobuf.message import DecodeError

from kvplug.dtypes import BFLOAT16, FLOAT16, DType
from kvplug.graph.metadata import EXPERTS_KEY, LOWERED_KEY, MAX_CONTEXT_KEY
from kvplug.ops.node_checks import check_nodes, walk

if TYPE_CHECKING:
    import onnx_ir as ir


def routed(source: Path | bytes) -> bytes | None:
    """The model in which each expert computes for its own tokens alone. None if it has no experts."""
    proto = _checked(source)
    return _serialised(_routed_model(proto)) if _has_experts(proto) else None


def for_cpu(source: Path | bytes, fused: bool) -> bytes | None:
    """The routed model, and with `fused` the fused one. None if neither changes it."""
    proto = _checked(source)
    has_experts, fused = _has_experts(proto), fused and _is_fusable(proto)
    if not (has_experts or fused):
        return None
    model = _routed_model(proto)
    if has_experts:
        # The provider would do this itself, but older versions then convert every expert's weights on every run.
        _upcast_if(model, FLOAT16)
    return _serialised(model, fused)


def upcast_bfloat16(source: Path | bytes, fused: bool) -> bytes | None:
    """The same, computing in float32. None if it has no bfloat16."""
    model = _routed_model(proto := _checked(source))
    return _serialised(model, fused and _is_fusable(proto)) if _upcast_if(model, BFLOAT16) else None


def _checked(source: Path | bytes) -> onnx.ModelProto:
    """Empty for ONNX Runtime's own format, and for a damaged file, which it will report."""
    try:
        proto = onnx.load_from_string(source if isinstance(source, bytes) else source.read_bytes())
    except DecodeError:
        return onnx.ModelProto()
    check_nodes(walk(proto))
    return proto


def _has_experts(proto: onnx.ModelProto) -> bool:
    return any(entry.key == EXPERTS_KEY for node in proto.graph.node for entry in node.metadata_props)


def _is_fusable(proto: onnx.ModelProto) -> bool:
    """An exported model. A session keeps the bytes that it was made from, so they must not hold the weights."""
    keys = {entry.key for entry in proto.metadata_props}
    has_weight_files = any(tensor.external_data for tensor in proto.graph.initializer)
    return MAX_CONTEXT_KEY in keys and LOWERED_KEY not in keys and has_weight_files


def _routed_model(proto: onnx.ModelProto) -> ir.Model:
    import onnx_ir as ir

    from kvplug.graph.passes.experts import route_experts

    model = ir.from_proto(proto)
    if _has_experts(proto):
        route_experts(model)
    return model


def _upcast_if(model: ir.Model, dtype: DType) -> bool:
    """Whether it has that type."""
    import onnx_ir as ir

    from kvplug.graph.passes.upcast import caches, infer_types, upcast, values

    infer_types(model)
    if found := ir.DataType.from_numpy(dtype) in (value.dtype for value in values(model)):
        upcast(model, kept={*model.graph.inputs, *model.graph.outputs, *caches(model)})
    return found


def _serialised(model: ir.Model, fused: bool = False) -> bytes:
    import onnx_ir as ir

    if fused:
        from kvplug.graph.passes.fusion import fuse

        fuse(model)
    return bytes(ir.to_proto(model).SerializeToString())
