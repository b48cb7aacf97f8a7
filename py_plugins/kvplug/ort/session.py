"""ONNX Runtime sessions that know kvplug's ops."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from kvplug.errors import KvplugError, check_number, require
from kvplug.folder import onnx_file
from kvplug.ort.attribute_names import check_model_attributes
from kvplug.ort.library import library_path, selected_kernels

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

CPU_PROVIDER = ["CPUExecutionProvider"]


def runtime() -> ModuleType:
    return require("onnxruntime", "Running a model", extra="cpu")


def register(options: SessionOptions) -> None:
    """Make the ops known to sessions created with `options`. Doing it again is harmless."""
    selected_kernels()
    options.register_custom_ops_library(str(library_path()))


def create_session(model: str | os.PathLike[str] | bytes, options: SessionOptions | None = None) -> InferenceSession:
    """A plain `onnxruntime.InferenceSession` on the CPU, for an ONNX file or a serialised model."""
    options = options or runtime().SessionOptions()
    register(options)
    source = model if isinstance(model, bytes) else onnx_file(Path(model))
    check_model_attributes(source)
    return stock_session(source, options)


def stock_session(model: Path | bytes, options: SessionOptions) -> InferenceSession:
    """A session with no ops but those that `options` already has."""
    with plain_errors("ONNX Runtime cannot load " + ("the model" if isinstance(model, bytes) else str(model))):
        return runtime().InferenceSession(model, options, CPU_PROVIDER, enable_fallback=False)


def quiet_options(threads: int | None = None) -> SessionOptions:
    """Options for kvplug's own sessions, which report errors by raising them and not in the log as well."""
    if threads is not None:
        check_number("threads", threads, Integral, 1, 1024)
    options = runtime().SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = int(threads or 0)
    return options


@contextmanager
def plain_errors(what: str) -> Iterator[None]:
    """ONNX Runtime's exceptions have no common base, and bury the cause under prefixes."""
    try:
        yield
    except KvplugError:
        raise
    except Exception as error:
        cause = re.split(r"Status Message: |\[ONNXRuntimeError\] : \d+ : \w+ : ", str(error))[-1]
        raise KvplugError(f"{what}: {cause.strip()}") from error
