"""Memory for caches."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from kvplug.dtypes import Array, DType
from kvplug.errors import KvplugError, OutOfDeviceMemoryError

PAGE_BYTES = 4096
CACHE_REMEDY = "Set a smaller cache_tokens (--cache-tokens), or free some memory."


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return zeros that start on a page. NumPy's own start mid-line, so a kernel's loads would straddle lines."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(size + PAGE_BYTES, np.uint8)
    start = -buffer.ctypes.data % PAGE_BYTES
    return buffer[start : start + size].view(dtype).reshape(shape)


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
    """Return the memory that the system could give out now, including what it would take from its page cache."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * int(fields["MemAvailable:"])


def physical_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
