"""A device on which onnxruntime-gpu's own CUDA provider loads and runs, with no GPU. See README.md."""

import ctypes
import inspect
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import emulator
from cmake_build import ROOT
from null_device.install import DRIVER, installed

VERSION = "1.32.0"
"""The onnxruntime-gpu that is used unless another is named."""


class Event(NamedTuple):
    kind: str
    """A kernel of `kvplug` or of the `provider`, a `library` call that computes, or a `graph` launch; an `upload`,
    `download`, `copy` or `fill`; a `wait`, a host `callback`, an `allocation`, or a call that was `ignored`."""
    name: str
    bytes: int
    stream: int
    replayed: bool
    """Whether a graph ran it."""


def environment(version: str = VERSION) -> dict[str, str]:
    """Return the environment of a process that has the null device, and this onnxruntime-gpu."""
    packages, libraries = installed(version)
    sources = [ROOT / folder for folder in ("py_plugins", "export", "serve", "benchmarks", "cli", "tests")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (packages, *sources))),
        "LD_LIBRARY_PATH": str(libraries),
        "NULL_DEVICE_EMULATOR": str(emulator.library_folder() / DRIVER),
        "KVPLUG_TEST_EMULATOR": "1",
        "KVPLUG_CACHE": str(ROOT / "build/cache"),
        "ORT_DISABLE_TELEMETRY": "1",
    }


class Process:
    """A child process that has the null device. A process can hold only one driver and one ONNX Runtime."""

    def __init__(self, version: str = VERSION, **variables: str) -> None:
        command = [sys.executable, "-m", "null_device.worker"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._child = subprocess.Popen(command, env=environment(version) | variables, **pipes)

    def __call__(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call a top-level function of any file in the child. Its arguments and its result or error are pickled."""
        place = Path(inspect.getfile(function)).resolve()
        pickle.dump((place, function.__name__, arguments, keywords), self._child.stdin)
        self._child.stdin.flush()
        try:
            result, error = pickle.load(self._child.stdout)
        except EOFError:
            raise RuntimeError(f"The null device's process ended with status {self._child.wait()}.") from None
        if error:
            raise error
        return result

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self._child.communicate()


@contextmanager
def recording() -> Iterator[list[Event]]:
    """In the child, yield a list that holds, on exit, what ran inside the block. Captured work runs when replayed."""
    take_log = ctypes.CDLL(DRIVER).null_device_take_log
    take_log.restype = ctypes.c_char_p
    take_log()
    events: list[Event] = []
    yield events
    for line in take_log().decode().splitlines():
        kind, name, size, stream, replayed = line.split("\t")
        events.append(Event(kind, name, int(size), int(stream), replayed == "1"))


@contextmanager
def skipping_kernels() -> Iterator[None]:
    """In the child, log kvplug's launches and do not run them. That is for a model too large for the emulator."""
    run_kernels = ctypes.CDLL(DRIVER).null_device_run_kernels
    run_kernels(False)
    try:
        yield
    finally:
        run_kernels(True)
