"""ONNX Runtime sessions that know kvplug's ops."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from kvplug.errors import KvplugError, check_number, require
from kvplug.graph.metadata import EXACT_KEY
from kvplug.model.folder import onnx_file
from kvplug.ort.forking import keep_after_fork
from kvplug.ort.library import library_path, selected_kernels
from kvplug.ort.matrices import SessionMatrices
from kvplug.ort.passes import for_cpu, has_experts, is_fusable, load_checked
from kvplug.ort.planner_callback import install_planner
from kvplug.ort.weight_files import check_complete, has_weight_files, over_same_weights

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir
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
    model: str | os.PathLike[str] | bytes,
    options: SessionOptions | None = None,
    *,
    streamed: bool = False,
    exact: bool = False,
    edited: ir.Model | None = None,
    first_pass: Callable[[onnx.ModelProto], None] | None = None,
) -> InferenceSession:
    """Create a session on the CPU provider. A 16-bit model computes in float32.

    With `streamed` the weights stay in their file, and each part is packed as it is used: the results are the same, and
    memory does not depend on the model's size. With `exact`, quantised weights multiply float32 activations. `edited`
    is loaded in place of the file's graph, over the file's weights, and is used up. `first_pass` changes the file's
    graph in place, before any other pass, and may add inputs.
    """
    options = options or runtime().SessionOptions()
    register(options)
    source = model if isinstance(model, bytes) else onnx_file(Path(model))
    load = partial(_load, source, options, streamed, exact, first_pass)
    try:
        session, was_bfloat16 = load(edited)
    except KvplugError as error:
        lacks_kernel = isinstance(error.__cause__, runtime().capi.onnxruntime_pybind11_state.NotImplemented)
        if not lacks_kernel or edited is not None or not _has_bfloat16(source):
            raise
        session, was_bfloat16 = load(upcast=True)
    if was_bfloat16:
        warnings.warn(
            "ONNX Runtime cannot compute in bfloat16 on the CPU, so this model runs upcast to float32. "
            "Its inputs, outputs and caches keep their types.",
            UpcastWarning,
            stacklevel=3,
        )
    return session


def _has_bfloat16(source: Path | bytes) -> bool:
    import onnx_ir as ir

    from kvplug.graph.toolkit import uses_type

    return uses_type(ir.from_proto(load_checked(source)), ir.DataType.BFLOAT16)


def _load(
    source: Path | bytes,
    options: SessionOptions,
    streamed: bool,
    exact: bool,
    first_pass: Callable[[onnx.ModelProto], None] | None,
    edited: ir.Model | None = None,
    upcast: bool = False,
) -> tuple[InferenceSession, bool]:
    """Return the session, and whether its model was upcast from bfloat16."""
    proto = load_checked(source)
    changed = None
    if first_pass:
        first_pass(proto)
        changed = proto.SerializeToString()
    metadata = {entry.key: entry.value for entry in proto.metadata_props} if edited is None else edited.metadata_props
    exact = exact or metadata.get(EXACT_KEY) == "1"
    fused = streamed or exact or (allows_fusion(options) and is_fusable(proto))
    if not proto.graph.output or not (fused or upcast or edited is not None or has_experts(proto)):
        return open_session(source, options, CPU_PROVIDER, changed), False

    import onnx_ir as ir

    # A saved model could not hold the packed matrices. If a weight file is missing, the options may hold its weights.
    packs = fused and not options.optimized_model_filepath and has_weight_files(source, proto)
    threads = options.intra_op_num_threads or min(os.cpu_count() or 1, 1024)
    rewritten = for_cpu(ir.from_proto(proto) if edited is None else edited, fused, threads if packs else None, upcast)
    if rewritten is None:
        return open_session(source, options, CPU_PROVIDER, changed), False
    with translate_errors("The weights cannot be loaded"):
        matrices = SessionMatrices(source, rewritten.matrices, exact)
        if not streamed:
            matrices.pack(threads)
    session_class = _reloading_from(source, options) if isinstance(source, Path) else None
    with matrices.on_offer():
        session = open_session(source, options, CPU_PROVIDER, rewritten.model, session_class)
    session.kvplug_matrices = matrices  # its nodes point into their memory
    return session, rewritten.was_bfloat16


def _reloading_from(file: Path, options: SessionOptions) -> type[InferenceSession]:
    """Return a session class whose `set_providers` loads `file` as it is.

    ONNX Runtime's own method would load the rewritten model again, when the options no longer point to its weights.
    """

    class Session(runtime().InferenceSession):  # type: ignore[misc]
        def set_providers(self, providers: object = None, provider_options: object = None) -> None:
            super().__init__(file, options, providers, provider_options, enable_fallback=False)
            self.kvplug_matrices = None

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
