"""Opening a model folder on a back end."""

from pathlib import Path

from kvplug.backends.base import Model
from kvplug.backends.cpu import CpuModel
from kvplug.backends.cuda import CudaModel
from kvplug.backends.trt import TrtModel
from kvplug.errors import KvplugError

BACKENDS = ("cpu", "cuda", "trt")


def open_model(folder: Path, backend: str = "cpu", threads: int | None = None) -> Model:
    if backend not in BACKENDS:
        raise KvplugError(f"backend is {backend!r}, but must be one of {', '.join(BACKENDS)}.")
    if backend == "cpu":
        return CpuModel(folder, threads, windows=True)
    if threads is not None:
        raise KvplugError(f"threads applies to the cpu back end, not to {backend}.")
    return CudaModel(folder) if backend == "cuda" else TrtModel(folder)
