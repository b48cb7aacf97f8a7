"""The cache of compiled kernels, in memory and on disk."""

import hashlib
import warnings
from functools import cache
from pathlib import Path

from kvplug.cuda.compiler import compile_kernel, compiler_version, options, sources
from kvplug.cuda.plan import Kernel
from kvplug.errors import KvplugError
from kvplug.files import cache_folder, staged_file

DIGEST_BYTES = hashlib.sha256().digest_size


def kernel_folder() -> Path:
    return cache_folder() / "kernels"


@cache
def cubin(kernel: Kernel) -> bytes:
    """Return a variant's cubin, from the disk cache or from NVRTC. It is always built from this release's sources."""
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
    """Compile a variant into the disk cache, unless it is there and undamaged, and return its file."""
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
    """Return a variant's file. The compiler's version stays out of the hash, so that a host without one can find it."""
    key = hashlib.sha256(repr((kernel.source, options(kernel), sources())).encode()).hexdigest()[:24]
    return kernel_folder() / f"{kernel.name}-{kernel.target}-{key}-nvrtc{compiler}.kernel"


def _read(path: Path) -> bytes | None:
    """Return a stored cubin, or None if it is missing or damaged. A damaged cubin can crash the driver."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    image = content[DIGEST_BYTES:]
    return image if content[:DIGEST_BYTES] == hashlib.sha256(image).digest() else None


def _write(path: Path, image: bytes) -> None:
    """Store a cubin after its checksum. Processes that race each write a whole file, and either may win."""
    with staged_file(path) as staged:
        staged.write_bytes(hashlib.sha256(image).digest() + image)
