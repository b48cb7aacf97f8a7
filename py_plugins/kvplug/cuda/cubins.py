"""Compiled kernels, kept in memory and on disk."""

import hashlib
import warnings
from pathlib import Path

from kvplug.cuda.compiler import compile_kernel, compiler_version, options, sources
from kvplug.cuda.plan import Kernel
from kvplug.errors import KvplugError
from kvplug.files import cache_folder, staged_file

DIGEST_BYTES = hashlib.sha256().digest_size

_in_memory: dict[Kernel, bytes] = {}


def kernel_folder() -> Path:
    return cache_folder() / "kernels"


def cubin(kernel: Kernel) -> bytes:
    if kernel not in _in_memory:
        _in_memory[kernel] = stored_or_compiled(kernel)
    return _in_memory[kernel]


def adopt(kernel: Kernel, image: bytes) -> None:
    """One that came from elsewhere, such as an engine."""
    _in_memory.setdefault(kernel, image)


def stored_or_compiled(kernel: Kernel) -> bytes:
    try:
        path = _path(kernel, compiler_version())
    except KvplugError as no_compiler:
        return _precompiled(kernel, no_compiler)
    if stored := _read(path):
        return stored
    image = compile_kernel(kernel).cubin
    try:
        _write(path, image)
    except KvplugError as error:
        reason = getattr(error.__cause__, "strerror", None) or error
        warnings.warn(f"Kernels cannot be kept in {path.parent} ({reason}), so each run compiles them.", stacklevel=1)
    return image


def precompile_kernel(kernel: Kernel) -> Path:
    """The variant's file, which is written unless it is there and whole."""
    path = _path(kernel, compiler_version())
    if not _read(path):
        _write(path, compile_kernel(kernel).cubin)
    return path


def _precompiled(kernel: Kernel, no_compiler: KvplugError) -> bytes:
    for path in sorted(kernel_folder().glob(_path(kernel, "*").name)):
        if stored := _read(path):
            return stored
    raise KvplugError(
        f"{no_compiler} Or run `kvplug precompile` where there is NVRTC, and copy its files to {kernel_folder()}, "
        f"which has no whole file for {kernel}."
    )


def _path(kernel: Kernel, compiler: str) -> Path:
    """The compiler's version stays out of the hash, so that a host that has no compiler can find the file."""
    key = hashlib.sha256(repr((kernel.source, options(kernel), sources())).encode()).hexdigest()[:24]
    return kernel_folder() / f"{kernel.name}-{kernel.target}-{key}-nvrtc{compiler}.kernel"


def _read(path: Path) -> bytes | None:
    """None for a file that is missing or damaged. The driver trusts a cubin, and a damaged one can crash it."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, image = content[:DIGEST_BYTES], content[DIGEST_BYTES:]
    return image if digest == hashlib.sha256(image).digest() else None


def _write(path: Path, image: bytes) -> None:
    """Processes that race each write a whole file, and either may win."""
    with staged_file(path) as staged:
        staged.write_bytes(hashlib.sha256(image).digest() + image)
