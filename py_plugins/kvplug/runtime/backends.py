"""Opening a model folder on a back end."""

from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.model import Model
from kvplug.ort.cuda_model import CudaModel
from kvplug.ort.model import OrtModel
from kvplug.trt.model import TrtModel

BACKENDS = ("cpu", "cuda", "trt")


def open_model(folder: Path, backend: str = "cpu", threads: int | None = None) -> Model:
    if backend not in BACKENDS:
        raise KvplugError(f"backend is {backend!r}, but must be one of {', '.join(BACKENDS)}.")
    if backend == "cpu":
        return OrtModel(folder, threads)
    if threads is not None:
        raise KvplugError(f"threads applies to the cpu back end, not to {backend}.")
    return CudaModel(folder) if backend == "cuda" else TrtModel(folder)
