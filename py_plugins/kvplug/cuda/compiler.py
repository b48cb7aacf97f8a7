"""Compiling a kernel variant to a cubin with NVRTC."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kvplug.cuda.plan import Kernel
from kvplug.errors import KvplugError, first_line


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with the assembler's count of registers and spills


@cache
def sources() -> dict[str, bytes]:
    """Return every kernel file by its path. A wheel has them beside this module, and a checkout in plugins/cuda."""
    folder = Path(__file__).with_name("kernels")
    if not folder.is_dir():
        folder = Path(__file__).parents[3] / "plugins/cuda"
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".cu", ".cuh"))
    if not files:
        raise KvplugError("kvplug's CUDA sources are missing. Reinstall the package.")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def options(kernel: Kernel) -> list[str]:
    return [
        f"--gpu-architecture={kernel.target}",
        "--std=c++20",
        "--generate-line-info",  # costs no speed, and lets profilers and sanitizers name the source
        "--ptxas-options=--verbose",
        "--no-cache",  # we have our own, and a hit in NVRTC's would leave the log empty
        "--device-as-default-execution-space",  # NVRTC 13.0 takes some lambdas for host functions
        *(f"-D{name}={value}" for name, value in kernel.macros),
    ]


def compiler_version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def compile_kernel(kernel: Kernel) -> Compiled:
    nvrtc = _nvrtc()
    files = sources()
    if kernel.architecture not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise KvplugError(f"NVRTC {compiler_version()} cannot compile for sm_{kernel.architecture}.")
    _, program = nvrtc.nvrtcCreateProgram(
        files[kernel.source],
        kernel.source.encode(),
        len(files),
        list(files.values()),
        [name.encode() for name in files],
    )
    try:
        flags = [option.encode() for option in options(kernel)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).decode(errors="replace")
        if status:
            raise KvplugError(f"NVRTC failed on {kernel}: {status.name}\n{log.strip(chr(0))}")
        return Compiled(_read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(get_size: Any, get_bytes: Any, program: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get_bytes(program, buffer)
    return bytes(buffer)


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        reason = first_line(error)[:200]
        raise KvplugError(f"NVRTC could not be loaded ({reason}). Install kvplug with its 'cuda' extra.") from error
    return nvrtc
