"""Reading `[tokens, heads, size]` out of a larger buffer."""

from collections.abc import Sequence

import numpy as np

from kvplug.dtypes import Array


def placed(buffer: Array, heads: int, size: int, strides: Sequence[int] | None, offset: int) -> Array:
    if strides is None:
        return buffer
    t, h, d = np.ogrid[: len(buffer), :heads, :size]
    elements: Array = buffer.reshape(-1)[offset + t * strides[0] + h * strides[1] + d]
    return elements
