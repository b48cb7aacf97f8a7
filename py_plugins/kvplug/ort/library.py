"""The native library that holds the ops."""

import ctypes
import os
from functools import cache
from pathlib import Path

import kvplug
from kvplug.dtypes import Array
from kvplug.errors import KvplugError


def library_path() -> Path:
    """Return the path of the custom-op library, for ONNX Runtime's `RegisterCustomOpsLibrary` in any language."""
    # An editable install keeps the sources and the built library in different folders.
    for folder in kvplug.__path__:
        if (path := Path(folder, "libkvplug_ort.so")).is_file():
            return path
    raise KvplugError("kvplug's native library is not built. Install the package: pip install '.[cpu]'")


def available_kernels() -> list[str]:
    """Return the instruction sets whose kernels this CPU can run, best first."""
    return _call_for_string("kvplug_available_cpu_kernels").split()


def selected_kernels() -> str:
    """Return the instruction set that a new session will use, or raise if `KVPLUG_CPU_ISA` is invalid."""
    if name := _call_for_string("kvplug_selected_cpu_kernels"):
        return name
    raise KvplugError(
        f"KVPLUG_CPU_ISA is '{os.environ.get('KVPLUG_CPU_ISA')}', "
        f"but this CPU runs only these kernels: {' '.join(available_kernels())}."
    )


def cache_copies() -> int:
    """Return how often ReshapeAndCache could not work in place, in runs made by this thread."""
    return int(_library().kvplug_cache_copies())


def cpu_nodes() -> int:
    """Return how many kvplug nodes ONNX Runtime has placed on the CPU, in sessions made by this thread."""
    return int(_library().kvplug_cpu_nodes())


def set_planner(callback: object) -> None:
    """Set the ctypes function that plans launches on the CUDA provider, or None. The caller keeps it alive."""
    _library().kvplug_set_planner(callback)


def read_memory(array: Array) -> None:
    """Pull a dense array through this core's caches at full speed, without the GIL."""
    _library().kvplug_read_memory(ctypes.c_void_p(array.ctypes.data), ctypes.c_int64(array.nbytes // 8))


def multiply_add(flops: int) -> int:
    """Do at least `flops` float32 operations at this core's peak rate, without the GIL, and return their number."""
    selected_kernels()
    function = _library().kvplug_multiply_add
    function.restype = ctypes.c_int64
    return int(function(ctypes.c_int64(flops)))


def packed_bytes(source: ctypes.Structure) -> int:
    """Return the size of a matrix in the layout that the kernels read."""
    function = _library().kvplug_packed_bytes
    function.restype = ctypes.c_int64
    return int(function(ctypes.byref(source)))


def pack(source: ctypes.Structure, part: int, parts: int) -> None:
    """Pack one of `parts` equal shares of a matrix, without the GIL."""
    _library().kvplug_pack(ctypes.byref(source), ctypes.c_int64(part), ctypes.c_int64(parts))


def offer_matrices(sources: object, count: int) -> None:
    """Set the array of matrices that nodes created by this thread may name. The caller keeps it alive."""
    _library().kvplug_offer_matrices(sources, ctypes.c_size_t(count))


def _call_for_string(name: str) -> str:
    function = getattr(_library(), name)
    function.restype = ctypes.c_char_p
    return bytes(function() or b"").decode()


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library_path()))
    except OSError as error:
        raise KvplugError(f"kvplug's native library does not load ({error}). Reinstall the package.") from error
