"""Checking the names of a stored model's attributes."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from kvplug.ops.attribute_names import check_nodes, walk


def check_model_attributes(model: Path | bytes) -> None:
    try:
        proto = onnx.load_from_string(model if isinstance(model, bytes) else model.read_bytes())
    except DecodeError:
        return  # ONNX Runtime's own format, or a damaged file, which it will report
    check_nodes(walk(proto))
