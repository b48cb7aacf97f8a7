"""Creating a session on the provider that the user names."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from kvplug.errors import KvplugError
from kvplug.ort.cuda_session import create_cuda_session
from kvplug.ort.session import create_cpu_session
from kvplug.ort.weight_files import restoring_weights_folder

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions


def create_session(
    model: str | os.PathLike[str] | bytes, options: SessionOptions | None = None, *, device: str = "cpu"
) -> InferenceSession:
    """Create an `onnxruntime.InferenceSession` for an ONNX file or a serialised model, on "cpu" or "cuda".

    An exported model's experts compute for their own tokens alone, and on the CPU its small ops are fused. On the CPU,
    a bfloat16 model runs upcast, with an `UpcastWarning`. Asking for CUDA where there is none is an error.
    """
    if device not in ("cpu", "cuda"):
        raise KvplugError(f"device is {device!r}, but must be 'cpu' or 'cuda'.")
    with restoring_weights_folder(options):
        return create_cpu_session(model, options) if device == "cpu" else create_cuda_session(model, options)
