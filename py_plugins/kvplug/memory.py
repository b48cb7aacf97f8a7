"""Host memory for caches."""

import math
import os

import numpy as np

from kvplug.dtypes import Array, DType

PAGE_BYTES = 4096


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros that start on a page. NumPy's own start mid-line, so that a kernel's loads would straddle lines."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(size + PAGE_BYTES, np.uint8)
    start = -buffer.ctypes.data % PAGE_BYTES
    return buffer[start : start + size].view(dtype).reshape(shape)


def physical_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
