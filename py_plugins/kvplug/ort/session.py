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
from kvplug.ort.weight_files import check_complete, over_same_weights

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

CPU_PROVIDER = ["CPUExecutionProvider"]
NO_KERNEL = re.compile(r"Provider type for (\w+) node with name '.*' is not set")
OUT_OF_MEMORY = re.compile("bad_alloc|Failed to allocate memory")


class UpcastWarning(RuntimeWarning):
    """A bfloat16 model computes in float32."""


def runtime() -> ModuleType:
    """Import `onnxruntime`, which is an optional dependency."""
    return require("onnxruntime", "Running a model", extra="cpu")


def register(options: SessionOptions) -> None:
    """Make the ops known to sessions created with `options`. Doing it again is harmless."""
    selected_kernels()
    install_planner()
    options.register_custom_ops_library(str(library_path()))


def allows_fusion(options: SessionOptions) -> bool:
    """At a lower level the user has asked for standard ops, and joined weights might be joined again on every run."""
    return int(options.graph_optimization_level) >= int(runtime().GraphOptimizationLevel.ORT_ENABLE_EXTENDED)


def create_cpu_session(
    model: str | os.PathLike[str] | bytes, options: SessionOptions | None = None
) -> InferenceSession:
    """Create a session on the CPU provider. A bfloat16 model that the provider has no kernels for runs upcast."""
    options = options or runtime().SessionOptions()
    register(options)
    source = model if isinstance(model, bytes) else onnx_file(Path(model))
    fused = allows_fusion(options)
    try:
        rewritten = for_cpu(source, fused)
        session_class = _reloading_from(source, options) if rewritten and isinstance(source, Path) else None
        return open_session(source, options, CPU_PROVIDER, rewritten, session_class)
    except KvplugError as error:
        lacks_kernel = isinstance(error.__cause__, runtime().capi.onnxruntime_pybind11_state.NotImplemented)
        if not lacks_kernel or (upcast := upcast_bfloat16(source, fused)) is None:
            raise
    session = open_session(source, options, CPU_PROVIDER, upcast)
    warnings.warn(
        "ONNX Runtime cannot compute in bfloat16 on the CPU, so this model runs upcast to float32. "
        "Its weights take twice their size in memory; its inputs, outputs and caches keep their types.",
        UpcastWarning,
        stacklevel=3,
    )
    return session


def _reloading_from(file: Path, options: SessionOptions) -> type[InferenceSession]:
    """Return a session class whose `set_providers` loads `file` as it is.

    ONNX Runtime's own method would load the rewritten model again, when the options no longer point to its weights.
    """

    class Session(runtime().InferenceSession):  # type: ignore[misc]
        def set_providers(self, providers: object = None, provider_options: object = None) -> None:
            super().__init__(file, options, providers, provider_options, enable_fallback=False)

    return Session


def open_session(
    source: Path | bytes,
    options: SessionOptions,
    providers: Sequence[object],
    rewritten: bytes | None = None,
    session_class: type[InferenceSession] | None = None,
) -> InferenceSession:
    """Create a session for `source`, or for `rewritten` over the weight files of `source`."""
    session_class = session_class or runtime().InferenceSession
    name = "the model" if isinstance(source, bytes) else source
    try:
        with (
            translate_errors(f"ONNX Runtime cannot load {name}"),
            over_same_weights(source, rewritten, options) as model,
        ):
            session = session_class(model, options, providers, enable_fallback=False)
    except KvplugError:
        # The files are only checked after a failure, since the options may hold the weights or name another folder.
        if isinstance(source, Path) and source.suffix != ".ort":
            check_complete(source)
        raise
    keep_after_fork(session)
    return session


def stock_session(model: Path | bytes, options: SessionOptions) -> InferenceSession:
    """Create a CPU session with no graph passes, and no ops but those that `options` already has."""
    return open_session(model, options, CPU_PROVIDER)


def quiet_options(threads: int | None = None) -> SessionOptions:
    """Return options for kvplug's own sessions, which raise their errors without also logging them."""
    if threads is not None:
        check_number("threads", threads, Integral, 1, 1024)
    options = runtime().SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = int(threads or 0)
    return options


@contextmanager
def translate_errors(what: str) -> Iterator[None]:
    """Turn ONNX Runtime's exceptions, which have no common base and long prefixes, into `KvplugError`."""
    try:
        yield
    except KvplugError:
        raise
    except Exception as error:
        cause = re.split(r"Status Message: |\[ONNXRuntimeError\] : \d+ : \w+ : ", str(error))[-1]
        cause = " ".join(cause.split())  # a command's failure is one line
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(cause):
            cause = f"out of memory ({cause}). Free some, or use a smaller cache or a quantised model."
        elif missing := NO_KERNEL.search(cause):
            cause = f"no provider has a kernel for {missing[1]} in the model's type. Export it in float16 or float32."
        raise KvplugError(f"{what}: {cause}") from error
