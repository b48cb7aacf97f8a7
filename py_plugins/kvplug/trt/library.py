"""The TensorRT module, its types, and its errors."""

import importlib
import importlib.util
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, DType
from kvplug.errors import KvplugError
from kvplug.machine import is_jetson, release

OLDEST = (10, 8)
FULL, RTX = "tensorrt", "tensorrt_rtx"
NUMPY_TYPES: dict[str, DType] = {"FLOAT": FLOAT32, "HALF": FLOAT16, "BF16": BFLOAT16, "FP8": FLOAT8} | {
    name: np.dtype(name.lower()) for name in ("INT8", "UINT8", "INT32", "INT64", "BOOL")
}

# TensorRT reports a failure as None or False, and its cause to a logger or, from a plugin, nowhere.
_causes: deque[tuple[float, str]] = deque(maxlen=1000)
_this_thread = threading.local()


@cache
def tensorrt() -> Any:
    """Import TensorRT, or TensorRT-RTX if only that is installed or KVPLUG_TENSORRT_RTX is 1.

    A process uses only one.
    """
    wants_rtx = os.environ.get("KVPLUG_TENSORRT_RTX") == "1"
    name = RTX if wants_rtx or (not _is_installed(FULL) and _is_installed(RTX)) else FULL
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise KvplugError(f"This needs {name}, which could not be imported ({error}). {_install(name)}") from error
    if name == FULL and release(module.__version__) < OLDEST:
        remedy = "Install JetPack 7 or later." if is_jetson() else "Upgrade it."
        raise KvplugError(f"TensorRT is {module.__version__}, but kvplug needs 10.8 or later. {remedy}")
    return module


def _install(name: str) -> str:
    if name == RTX:
        return "Install tensorrt-rtx."
    if is_jetson():
        return "On a Jetson it comes with JetPack: use the system's Python, in a venv made with --system-site-packages."
    return "Install tensorrt, or kvplug with its 'tensorrt' extra."


def is_rtx() -> bool:
    return bool(tensorrt().__name__.startswith(RTX))


def product() -> str:
    return f"{'TensorRT-RTX' if is_rtx() else 'TensorRT'} {tensorrt().__version__}"


def numpy_type(given: Any) -> DType:
    """Convert a TensorRT type, bfloat16 and fp8 included. One that NumPy lacks becomes void, which no op takes."""
    return NUMPY_TYPES.get(given.name, np.dtype("V1"))


def data_type(dtype: DType) -> Any:
    return next(getattr(tensorrt().DataType, name) for name, known in NUMPY_TYPES.items() if known == dtype)


@cache
def logger() -> Any:
    """Return the process's one TensorRT logger. Its messages go to the Python logger of this module."""
    trt = tensorrt()

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                _note(message)
            # The parser warns of every attribute that a node leaves at its default.
            warns = severity == trt.ILogger.WARNING and "not found in plugin node" not in message
            logging.getLogger(__name__).log(logging.WARNING if warns else logging.DEBUG, "TensorRT: %s", message)

    return Logger()


@contextmanager
def reporting() -> Iterator[None]:
    """Record a plugin's error for `failure`, because TensorRT does not pass an exception on to its caller."""
    try:
        yield
    except KvplugError as error:
        _note(str(error))
        raise


def forget_causes() -> None:
    """Make this thread's next `failure` ignore earlier errors.

    All threads' errors are kept in one list, since TensorRT may log from a thread of its own.
    """
    _this_thread.since = time.monotonic()


def failure(what: str, remedy: str = "") -> KvplugError:
    """Make an error from the first causes recorded since `forget_causes`. Later ones only follow from those."""
    recent = dict.fromkeys(cause for when, cause in _causes.copy() if when >= getattr(_this_thread, "since", 0))
    causes = " ".join(cause.strip().rstrip(".") + "." for cause in list(recent)[:3])
    return KvplugError(f"{what}. {causes or 'TensorRT gave no reason.'} {remedy}".strip())


def _note(cause: str) -> None:
    _causes.append((time.monotonic(), cause))


def _is_installed(name: str) -> bool:
    return bool(sys.modules[name] if name in sys.modules else importlib.util.find_spec(name))
