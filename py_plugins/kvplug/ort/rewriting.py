"""What a model becomes for ONNX Runtime alone. It keeps its inputs, outputs and weight files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import onnx
from google.protobuf.message import DecodeError

from kvplug.dtypes import BFLOAT16, FLOAT16, DType
from kvplug.folder import EXPERTS_KEY

if TYPE_CHECKING:
    import onnx_ir as ir


def routed(source: Path | bytes, on_cpu: bool = False) -> bytes | None:
    """The model in which each expert computes for its own tokens alone. None if it has no experts."""
    content = _content(source)
    if EXPERTS_KEY.encode() not in content or (model := _routed_model(content)) is None:
        return None
    if on_cpu:
        # The provider would do this itself, but older versions then convert every expert's weights on every run.
        _upcast_if(model, FLOAT16)
    return _serialised(model)


def upcast_bfloat16(source: Path | bytes) -> bytes | None:
    """The routed model, computing in float32. None if it has no bfloat16."""
    model = _routed_model(_content(source))
    return _serialised(model) if model is not None and _upcast_if(model, BFLOAT16) else None


def _upcast_if(model: ir.Model, dtype: DType) -> bool:
    """Whether it has that type."""
    import onnx_ir as ir

    from kvplug.ort.upcast import caches, infer_types, upcast, values

    infer_types(model)
    if found := ir.DataType.from_numpy(dtype) in (value.dtype for value in values(model)):
        upcast(model, kept={*model.graph.inputs, *model.graph.outputs, *caches(model)})
    return found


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
