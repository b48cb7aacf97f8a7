"""Device arrays as other libraries present them, and processes of their own for what needs a fresh driver."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import emulator
import kvplug.cuda
import tensorrt_host
from kvplug.cuda import driver
from kvplug.cuda.memory import uploaded

ROOT = Path(__file__).parents[2]


class Foreign:
    """Like a Numba array. Keywords replace fields of its interface."""

    def __init__(self, array, **changes):
        self.view, self.dtype = uploaded(array), array.dtype
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "typestr": "|V1" if array.dtype.name.startswith("float8") else array.dtype.str,
            "data": (self.view.address, False),
            "strides": None,
        } | changes

    def get(self):
        driver.call("cuCtxSynchronize")
        return self.view.download()


def foreign(arrays):
    return {name: Foreign(array) for name, array in arrays.items()}


def with_outputs(inputs):
    """The keywords of a call of xqa_attention, on the host."""
    rows = inputs["query"].shape[:2]
    output = np.ones((*rows, inputs["value_cache"].shape[3]), inputs["query"].dtype)
    return inputs | {"output": output, "lse": np.ones(rows, np.float32)}


def attend(inputs, **keywords):
    arrays = foreign(with_outputs(inputs))
    kvplug.cuda.xqa_attention(**arrays, **keywords)
    return [arrays["output"].get(), arrays["lse"].get()]


def python(code, *arguments, without=(), driver=True, tensorrt=True, **environment):
    """Starts a process in which the modules `without` cannot be imported."""
    if driver and not emulator.real_gpu():
        environment["LD_LIBRARY_PATH"] = str(emulator.library_folder())
    prelude = f"import sys; sys.modules.update(dict.fromkeys({without!r}))\n"
    if tensorrt:
        prelude += f"sys.path.append({str(tensorrt_host.SHIM)!r})\n"
    paths = os.pathsep.join(
        str(ROOT / folder) for folder in ("py_plugins", "export", "serve", "benchmarks", "cli", "tests")
    )
    return subprocess.Popen(
        [sys.executable, "-c", prelude + code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finished(process, status=0):
    """Standard output and standard error."""
    streams = process.communicate()
    assert process.returncode == status, streams
    return streams
