"""The back ends that a comparison can run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kvplug.backends.base import Limits, Model
from kvplug.backends.cpu import CpuModel
from kvplug.backends.cuda import CudaModel
from kvplug.backends.trt import TrtModel
from kvplug.cuda import driver
from kvplug.errors import KvplugError
from kvplug.model.folder import MODEL, is_model_folder
from kvplug.ort.cuda_session import gpu_runtime
from kvplug.ort.library import selected_kernels
from kvplug.trt.library import product
from kvplug.trt.metadata import ENGINE
from kvplug_cli.polygraphy.engine_runners import SavedEngineRunner
from kvplug_cli.polygraphy.runners import InPlaceRunner, KvplugCudaRunner, KvplugOrtRunner


class Compared(NamedTuple):
    description: str
    runner: InPlaceRunner
    model: Callable[[], Model]
    limits: Limits | None = None  # if not every step fits


def open_backends(file: Path, asked: Sequence[str]) -> tuple[dict[str, Compared], dict[str, str]]:
    """Open the back ends that were asked for, or else all that can run. Also return why the others cannot."""
    opened = {}
    left_out = {}
    for name in asked or OPENERS:
        try:
            opened[name] = OPENERS[name](file)
        except KvplugError as error:
            if asked or name == "cpu":
                raise
            left_out[name] = str(error)
    return opened, left_out


def _cpu(file: Path) -> Compared:
    description = f"ONNX Runtime, with the {selected_kernels()} kernels"
    return Compared(description, KvplugOrtRunner(file, "cpu"), lambda: CpuModel(file.parent, file=file.name))


def _cuda(file: Path) -> Compared:
    gpu_runtime()
    description = f"ONNX Runtime's CUDA provider, on {driver.device_name(0)}"
    return Compared(description, KvplugCudaRunner(file, "cuda"), lambda: CudaModel(file.parent, file.name))


def _trt(file: Path) -> Compared:
    if file.name != MODEL or not is_model_folder(file.parent):
        raise KvplugError("Only a model folder has a saved engine. For this file, use: polygraphy run --kvplug-trt")
    built = TrtModel(file.parent)
    kind = "with plugins" if built.has_plugins else "without plugins"
    description = f"{ENGINE} {kind}, in {product()} on {driver.device_name(built.engine.ordinal)}"
    return Compared(description, SavedEngineRunner(file, built, "trt"), lambda: built, built.limits)


OPENERS = {"cpu": _cpu, "cuda": _cuda, "trt": _trt}
