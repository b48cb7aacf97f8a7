"""llama.cpp's tensor library, through ctypes. Only its functions are used, since its structures change."""

import ctypes
import shutil
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


P = c_void_p
# The result's type, then the arguments'.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "init": (P, InitParams),
    "free": (None, P),
    "tensor_overhead": (c_size_t,),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "new_graph_custom": (P, P, c_size_t, c_bool),
    "build_forward_expand": (None, P, P),
    "new_tensor_4d": (P, P, c_int, *[c_int64] * 4),
    "view_4d": (P, P, P, *[c_int64] * 4, *[c_size_t] * 4),
    "permute": (P, P, P, *[c_int] * 4),
    "cont": (P, P, P),
    "mul_mat": (P, P, P, P),
    "soft_max_ext": (P, P, P, P, c_float, c_float),
    "flash_attn_ext": (P, P, P, P, P, P, c_float, c_float, c_float),
    "set_output": (None, P),
    "get_data": (P, P),
    "gallocr_new": (P, P),
    "gallocr_alloc_graph": (c_bool, P, P),
    "gallocr_free": (None, P),
    "threadpool_params_init": (None, P, c_int),
    "threadpool_new": (P, P),
    "threadpool_free": (None, P),
    "backend_cpu_init": (P,),
    "backend_cpu_set_n_threads": (None, P, c_int),
    "backend_cpu_set_threadpool": (None, P, P),
    "backend_cpu_buffer_type": (P,),
    "backend_cpu_buffer_from_ptr": (P, P, c_size_t),
    "backend_tensor_alloc": (c_int, P, P, P),
    "backend_buffer_free": (None, P),
    "backend_graph_compute": (c_int, P, P),
    "backend_free": (None, P),
}
INSTRUCTIONS = ("avx512", "avx2", "avx", "sve", "neon", "sse3")


class Ggml:
    """The best build of the library for this CPU. Its function `ggml_X` is the attribute `X`."""

    def __init__(self, variants: list[Path]) -> None:
        try:
            library = max((ctypes.CDLL(str(path)) for path in variants), key=_score)
            if not _score(library):
                raise OSError("this CPU runs none of its builds")
            self._functions = {name: getattr(library, f"ggml_{name}") for name in SIGNATURES}
            best = next((name for name in INSTRUCTIONS if getattr(library, f"ggml_cpu_has_{name}")()), "portable")
        except (OSError, AttributeError) as error:
            raise KvplugError(f"llama.cpp's library in {variants[0].parent} cannot be used: {error}") from error
        for name, function in self._functions.items():
            function.restype, *function.argtypes = SIGNATURES[name]
        self.description = f"ggml {self.version().decode()} for {best}"

    def __getattr__(self, name: str) -> Any:
        return self._functions[name]


def find_ggml(folder: Path | None) -> Ggml | None:
    """Load ggml from a build or an installation of llama.cpp: by default the one whose llama-cli is on PATH, if any."""
    program = shutil.which("llama-cli")
    root = folder or (Path(program).resolve().parent.parent if program else None)
    places = [root, root / "bin", root / "lib", root / "lib64"] if root else []
    for place in places:
        if variants := sorted(place.glob("libggml-cpu*.so")):
            return Ggml([path.resolve() for path in variants])
    if folder:
        raise KvplugError(f"--llama-cpp is {folder}, but there is no libggml-cpu.so in it, or in its bin or lib.")
    return None


def _score(library: ctypes.CDLL) -> int:
    """Return how well a build suits this CPU, or 0 if it does not run. A release has one for each family of CPUs."""
    return int(library.ggml_backend_score()) if hasattr(library, "ggml_backend_score") else 1
