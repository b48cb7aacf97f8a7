"""Sessions on onnxruntime-gpu's CUDA provider, and running them on device memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from onnx import ModelProto, helper

from kvplug.cuda import driver
from kvplug.cuda.compiler import compiler_version
from kvplug.cuda.memory import NOWHERE, DeviceView, uploaded
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.machine import release
from kvplug.model.folder import onnx_file
from kvplug.model.spec import cache_output
from kvplug.ort.binding import copy_to_array
from kvplug.ort.cuda_passes import for_cuda
from kvplug.ort.library import cpu_nodes
from kvplug.ort.placement import check_placement, record_placement
from kvplug.ort.session import allows_fusion, open_session, register, runtime

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, IOBinding, RunOptions, SessionOptions

PROVIDER = "CUDAExecutionProvider"
OLDEST = "1.24.4"
FIRST_SWIGLU = (1, 32)
INSTALL = f"pip install 'onnxruntime-gpu[cuda,cudnn]>={OLDEST}'"


def gpu_runtime() -> ModuleType:
    """Import `onnxruntime`, and check that it has a recent CUDA provider and that there is a GPU."""
    try:
        import onnxruntime
    except ImportError as error:
        raise KvplugError(f"Running a model on CUDA needs onnxruntime-gpu ({error}). Run: {INSTALL}") from error
    if PROVIDER not in onnxruntime.get_available_providers():
        raise KvplugError(
            f"This ONNX Runtime has no CUDA provider. Run: pip uninstall onnxruntime onnxruntime-gpu && {INSTALL}"
        )
    if release(onnxruntime.__version__) < release(OLDEST):
        raise KvplugError(
            f"onnxruntime-gpu is {onnxruntime.__version__}, which would run much of a model on the CPU. "
            f"kvplug needs {OLDEST} or later. Run: {INSTALL}"
        )
    driver.bindings()
    return runtime()


def create_cuda_session(
    model: str | os.PathLike[str] | bytes,
    options: SessionOptions | None = None,
    ordinal: int = 0,
    stream: int = 0,
    first_pass: Callable[[ModelProto], None] | None = None,
) -> InferenceSession:
    """Create an `onnxruntime.InferenceSession` that runs the whole model on the GPU.

    Given a `stream`, which must outlive it, the session queues all its work there, and the caller can capture that.
    `first_pass` changes the graph in place, before any other pass, and may add inputs.
    """
    onnxruntime = gpu_runtime()
    options = options or onnxruntime.SessionOptions()
    register(options)
    record_placement(options)
    source = model if isinstance(model, bytes) else onnx_file(Path(model))
    has_swiglu = release(onnxruntime.__version__) >= FIRST_SWIGLU
    rewritten = for_cuda(source, allows_fusion(options), has_swiglu, first_pass)
    _load_libraries(onnxruntime)
    # Without strict mode, older versions sum a fused norm's squares in 16 bits, where they overflow.
    settings = {"device_id": ordinal, "use_tf32": 0, "enable_skip_layer_norm_strict_mode": 1}
    if stream:
        settings["user_compute_stream"] = stream
    before = cpu_nodes()
    session = open_session(source, options, [(PROVIDER, settings)], rewritten)
    # In both cases ONNX Runtime would carry on, on the CPU.
    if PROVIDER not in session.get_providers():
        raise KvplugError(
            f"ONNX Runtime's CUDA provider did not load, and its log says why. For its CUDA libraries, run: {INSTALL}"
        )
    if misplaced := cpu_nodes() - before:
        raise KvplugError(
            f"ONNX Runtime gave {misplaced} of the model's kvplug nodes to the CPU, as it does when a node's inputs "
            "are all constants or come from shapes. Make one of them an input of the graph."
        )
    check_placement(session, rewritten or source)
    return session


def _load_libraries(onnxruntime: ModuleType) -> None:
    # A build for CUDA 12 loads that version's NVRTC, and cuda-bindings takes whichever it finds loaded.
    with suppress(KvplugError):
        compiler_version()
    onnxruntime.preload_dlls()  # the loader does not look where pip puts cuBLAS and cuDNN


def ordinal_of(session: InferenceSession) -> int:
    """Return the number of the GPU that a session runs on."""
    if PROVIDER not in session.get_providers():
        raise KvplugError("The session is not on the CUDA provider.")
    return int(session.get_provider_options()[PROVIDER]["device_id"])


def run_options(wait: bool) -> RunOptions:
    """Return the options for a run. Without `wait` it returns once its work is queued, so that it can be captured."""
    options = runtime().RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "0" if wait else "1")
    return options


def bind_views(
    binding: IOBinding, ordinal: int, inputs: Mapping[str, DeviceView], outputs: Mapping[str, DeviceView]
) -> None:
    """Bind device memory, which the caller keeps alive.

    It first waits for kvplug's uploads, because the provider's stream does not.
    """
    driver.call("cuStreamSynchronize", 0)
    for bind_one, views in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, view in views.items():
            element_type = helper.np_dtype_to_tensor_dtype(view.dtype)
            bind_one(name, "cuda", ordinal, element_type, view.shape, view.address or NOWHERE)


def run_on_device(session: InferenceSession, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Upload the inputs, run the session and return all its outputs.

    An output named `X.out` is written in place on the device, and then copied into the input `X`.
    """
    ordinal = ordinal_of(session)
    names = [output.name for output in session.get_outputs()]
    caches = {cache_output(name): name for name in inputs if cache_output(name) in names}
    allocated = [name for name in names if name not in caches]
    with driver.on_device(ordinal):
        views = {name: uploaded(array) for name, array in inputs.items()}
        binding = session.io_binding()
        for name in allocated:
            binding.bind_output(name)
        bind_views(binding, ordinal, views, {output: views[name] for output, name in caches.items()})
        session.run_with_iobinding(binding)
        results = dict(zip(allocated, map(copy_to_array, binding.get_outputs()), strict=False))
        for name in caches.values():
            inputs[name][...] = views[name].download()
    return {name: inputs[caches[name]] if name in caches else results[name] for name in names}
