"""ONNX Runtime sessions that know kvplug's ops."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from kvplug.errors import KvplugError, check_number, require
from kvplug.model.folder import onnx_file
from kvplug.ort.forking import keep_after_fork
from kvplug.ort.library import library_path, selected_kernels
from kvplug.ort.passes import for_cpu, upcast_bfloat16
from kvplug.ort.planner_callback import install_planner
from kvplug.ort.weight_files import check_complete, in_place_of, reloading

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

CPU_PROVIDER = ["CPUExecutionProvider"]
OUT_OF_MEMORY = re.compile("bad_alloc|Failed to allocate memory")


class UpcastWarning(RuntimeWarning):
    """A bfloat16 model computes in float32."""


def runtime() -> ModuleType:
    return require("onnxruntime", "Running a model", extra="cpu")


def register(options: SessionOptions) -> None:
    """Make the ops known to sessions created with `options`. Doing it again is harmless."""
    selected_kernels()
    install_planner()
    options.register_custom_ops_library(str(library_path()))


def create_cpu_session(
    model: str | os.PathLike[str] | bytes, options: SessionOptions | None = None
) -> InferenceSession:
    """A bfloat16 model that the provider has no kernels for runs upcast."""
    options = options or runtime().SessionOptions()
    register(options)
    source = model if isinstance(model, bytes) else onnx_file(Path(model))
    # At a lower level the user has asked for standard ops, and joined weights might be joined again on every run.
    fused = int(options.graph_optimization_level) >= int(runtime().GraphOptimizationLevel.ORT_ENABLE_EXTENDED)
    try:
        return reloading(source, open_session(source, options, CPU_PROVIDER, for_cpu(source, fused)))
    except KvplugError as error:
        if "NOT_IMPLEMENTED" not in str(error.__cause__) or (upcast := upcast_bfloat16(source, fused)) is None:
            raise
    session = open_session(source, options, CPU_PROVIDER, upcast)
    warnings.warn(
        "ONNX Runtime cannot compute in bfloat16 on the CPU, so this model runs upcast to float32. "
        "Its weights take twice their size in memory; its inputs, outputs and caches keep their types.",
        UpcastWarning,
        stacklevel=3,
    )
    return session


def open_session(
    source: Path | bytes, options: SessionOptions, providers: Sequence[object], rewritten: bytes | None = None
) -> InferenceSession:
    """`rewritten` is loaded in place of `source`, over the same weight files."""
    name = "the model" if isinstance(source, bytes) else source
    try:
        with plain_errors(f"ONNX Runtime cannot load {name}"), in_place_of(source, rewritten, options) as model:
            session = runtime().InferenceSession(model, options, providers, enable_fallback=False)
    except KvplugError:
        # Only now, since the caller's options may hold the weights, or name another folder for them.
        if isinstance(source, Path) and source.suffix != ".ort":
            check_complete(source)
        raise
    keep_after_fork(session)
    return session


def stock_session(model: Path | bytes, options: SessionOptions) -> InferenceSession:
    """A session with no ops but those that `options` already has."""
    return open_session(model, options, CPU_PROVIDER)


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
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(cause):
            cause = f"out of memory ({cause.strip()}). Free some, or use a smaller cache or a quantised model."
        raise KvplugError(f"{what}: {cause.strip()}") from error
