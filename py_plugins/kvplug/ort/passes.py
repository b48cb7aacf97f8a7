"""Choosing the graph passes to apply when ONNX Runtime loads a model.

Each function returns the rewritten model, which keeps its inputs, outputs and weight files, or None to load the
source as it is.
"""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from kvplug.dtypes import BFLOAT16, FLOAT16, DType
from kvplug.graph.metadata import EXPERTS_KEY, LOWERED_KEY, MAX_CONTEXT_KEY
from kvplug.ops.node_checks import check_nodes, walk


def for_cpu(source: Path | bytes, fused: bool) -> bytes | None:
    """Route the model's experts, and with `fused` fuse its small ops."""
    proto = load_checked(source)
    if has_experts(proto):
        # The provider would upcast float16 itself, but older versions then convert each expert's weights on every run.
        return _apply_passes(proto, fused, upcast_from=FLOAT16)
    return _apply_passes(proto, fused) if fused and is_fusable(proto) else None


def upcast_bfloat16(source: Path | bytes, fused: bool) -> bytes | None:
    """Do as `for_cpu` does, and make the model compute in float32. Return None if it has no bfloat16."""
    return _apply_passes(load_checked(source), fused, upcast_from=BFLOAT16, must_upcast=True)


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


def _apply_passes(
    proto: onnx.ModelProto, fused: bool = False, upcast_from: DType | None = None, must_upcast: bool = False
) -> bytes | None:
    """Route the experts, upcast the model if it uses the type `upcast_from`, and fuse it if asked."""
    # These are imported here so that only a model that needs a pass pays for importing onnx_ir.
    import onnx_ir as ir

    from kvplug.graph.passes import experts, fusion, upcast
    from kvplug.graph.toolkit import uses_type

    model = ir.from_proto(proto)
    if has_experts(proto):
        experts.route_experts(model)
    if upcast_from is not None and uses_type(model, ir.DataType.from_numpy(upcast_from)):
        upcast.upcast_activations(model)
    elif must_upcast:
        return None
    if fused and is_fusable(proto):
        fusion.fuse_for_cpu(model)
    return bytes(ir.to_proto(model).SerializeToString())
