"""Memory for caches, and how much of it there is."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from kvplug.dtypes import Array, DType
from kvplug.errors import KvplugError, OutOfDeviceMemoryError

PAGE_BYTES = 4096
HUGE_PAGE_BYTES = 2 << 20
PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
CACHE_REMEDY = "Set a smaller cache_tokens (--cache-tokens), or free some memory."


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return zeros that start on a page. NumPy's own start mid-line, so a kernel's loads would straddle lines."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(size + PAGE_BYTES, np.uint8)
    start = -buffer.ctypes.data % PAGE_BYTES
    return buffer[start : start + size].view(dtype).reshape(shape)


def on_huge_pages(size: int, after: int = 0) -> Array:
    """Return `size` zero bytes, of which all but the first `after` are on huge pages if the system has any."""
    try:
        pages = mmap.mmap(-1, size + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"{size / 2**20:,.0f} MiB cannot be mapped") from error
    memory = np.frombuffer(pages, np.uint8)
    start = -(memory.ctypes.data + after) % HUGE_PAGE_BYTES
    with suppress(AttributeError, OSError):  # only Linux has them, and not always
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        if size > after:
            pages.madvise(mmap.MADV_HUGEPAGE, start + after, size - after)
    return memory[start : start + size]


def cache_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return a cache that takes memory as it fills. A short request would not fill a huge page in every layer."""
    return on_huge_pages(math.prod(shape) * dtype.itemsize, after=HUGE_PAGE_BYTES // 2).view(dtype).reshape(shape)


@contextmanager
def allocating_cache(tokens: int, bytes_per_token: int, remedy: str = CACHE_REMEDY) -> Iterator[None]:
    """Name the cache's size, and a remedy, if the block runs out of memory on the host or on the GPU."""
    try:
        yield
    except (MemoryError, OutOfDeviceMemoryError) as error:
        memory = "memory" if isinstance(error, MemoryError) else "GPU memory"
        size = f"{tokens * bytes_per_token / 2**20:,.0f} MiB"
        raise KvplugError(
            f"There is not enough {memory} for a cache of {tokens:,} tokens ({size}). {remedy}"
        ) from error


def available_bytes() -> int:
    """Return the memory that this process could get now, including what the page cache would give up."""
    available = [_meminfo("MemAvailable")]
    for group, limit in _cgroup_values("memory.max", "memory.limit_in_bytes"):
        counts = _counts(group / "memory.stat")
        if (used := counts.get("anon", counts.get("total_rss"))) is not None:
            available.append(max(0, limit - used - counts.get("total_shmem", counts.get("shmem", 0))))
    return min(available)


def physical_bytes() -> int:
    """Return the machine's memory, or its container's limit if that is less."""
    limits = [limit for _, limit in _cgroup_values("memory.max", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def memory_and_swap_bytes() -> float:
    """Return the most memory that this process could ever hold. Other systems than Linux add swap as they need it."""
    if not (PROC / "meminfo").is_file():
        return math.inf
    swap = min([_meminfo("SwapTotal"), *(limit for _, limit in _cgroup_values("memory.swap.max"))])
    return min([physical_bytes() + swap, *(limit for _, limit in _cgroup_values("memory.memsw.limit_in_bytes"))])


def _meminfo(field: str) -> int:
    return 1024 * _counts(PROC / "meminfo")[f"{field}:"]


def _counts(file: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, _read(file).splitlines())}


def _cgroup_values(*files: str) -> Iterator[tuple[Path, int]]:
    """Yield each cgroup, of version 1 or 2, that holds this process and has a number in one of these files."""
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for group in (CGROUPS / controllers / ancestor for ancestor in (own, *own.parents)):
            values = (_read(group / file).strip() for file in files)
            yield from ((group, int(value)) for value in values if value.isdigit())


def _read(file: Path) -> str:
    """Return a file of the kernel's, or "" if this system has none or hides it."""
    try:
        return file.read_text()
    except OSError:
        return ""
