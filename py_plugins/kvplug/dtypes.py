"""The element types that the ops take, and how values are stored in them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

QUANTISED_RANGE = {INT8: (-128.0, 127.0), FLOAT8: (-448.0, 448.0)}


def can_cache(activation: DType, cache: DType) -> bool:
    return activation in (cache, FLOAT32) or cache in QUANTISED_RANGE


def real_values(stored: Array, scales: ArrayLike = 1.0) -> Array:
    """Dequantise `[..., heads, size]` to float64. `scales` is one value, or one for each head."""
    return stored.astype(np.float64) * np.asarray(scales, np.float32)[..., None]


def stored_values(real: Array, dtype: DType, scales: ArrayLike = 1.0) -> Array:
    """Return `[..., heads, size]` as a cache of type `dtype` holds it."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = real.astype(np.float32)
        if dtype in QUANTISED_RANGE:
            values = np.clip(values / np.asarray(scales, np.float32)[..., None], *QUANTISED_RANGE[dtype])
        if dtype == INT8:
            values = np.rint(np.nan_to_num(values))
        return values.astype(dtype)
