"""What a model becomes for ONNX Runtime alone. It keeps its inputs, outputs and weight files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import onnx
from google.protobuf.message import DecodeError

from kvplug.folder import EXPERTS_KEY

if TYPE_CHECKING:
    import onnx_ir as ir


def routed(source: Path | bytes) -> bytes | None:
    """The model in which each expert computes for its own tokens alone. None if it has no experts."""
    content = _content(source)
    if EXPERTS_KEY.encode() not in content or (model := _routed_model(content)) is None:
        return None
    return _serialised(model)


def upcast_bfloat16(source: Path | bytes) -> bytes | None:
    """The routed model, computing in float32. None if it has no bfloat16."""
    import onnx_ir as ir

    from kvplug.ort.upcast import caches, infer_types, upcast, values

    if (model := _routed_model(_content(source))) is None:
        return None
    infer_types(model)
    if all(value.dtype != ir.DataType.BFLOAT16 for value in values(model)):
        return None
    upcast(model, kept={*model.graph.inputs, *model.graph.outputs, *caches(model)})
    return _serialised(model)


def _content(source: Path | bytes) -> bytes:
    return source if isinstance(source, bytes) else source.read_bytes()


def _routed_model(content: bytes) -> ir.Model | None:
    import onnx_ir as ir

    from kvplug.ort.experts import route_experts

    try:
        model = ir.from_proto(onnx.load_from_string(content))
    except DecodeError:
        return None  # ONNX Runtime's own format, or a damaged file, which it will report
    route_experts(model)
    return model


def _serialised(model: ir.Model) -> bytes:
    import onnx_ir as ir

    return bytes(ir.to_proto(model).SerializeToString())
