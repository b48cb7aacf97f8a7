"""The formats of quantised weights, and rounding a matrix to the nearest values of one."""

from typing import NamedTuple

import numpy as np

from kvplug.dtypes import FLOAT8, INT8, Array, DType
from kvplug_export.quantisation.matrix import INT4, QuantisedMatrix

BLOCK_SIZE = 32
# Where the search tries a block's largest magnitude among int4's values. Beyond 8 it is clipped.
TRIED_LEVELS = (7.0, 7.4, 7.8, 8.2, 8.6, 9.0, 9.6)


class Format(NamedTuple):
    """A symmetric format with 16-bit scales."""

    dtype: DType
    lowest: int
    highest: int
    block_size: int  # inputs that share a scale; with 0, all of them do

    def nearest(self, scaled: Array) -> Array:
        """Return the nearest value of the format to each number, as float32."""
        clipped = scaled.clip(self.lowest, self.highest)
        return np.asarray(clipped.astype(FLOAT8).astype(np.float32) if self.dtype == FLOAT8 else np.rint(clipped))


INT4_BLOCKS = Format(INT4, -8, 7, BLOCK_SIZE)
# Without -128, a kernel can move a weight's sign to the activation.
INT8_BLOCKS = Format(INT8, -127, 127, BLOCK_SIZE)
INT8_COLUMNS = Format(INT8, -127, 127, 0)
FP8_COLUMNS = Format(FLOAT8, -448, 448, 0)


def round_to_nearest(matrix: Array, to: Format, scale_dtype: DType) -> QuantisedMatrix:
    """Quantise a float32 `[inputs, outputs]` matrix, each value on its own."""
    inputs, outputs = matrix.shape
    blocks = matrix.reshape(-1, to.block_size or inputs, outputs)
    if to.dtype == INT4:
        scales = search_scales(matrix, np.ones(inputs, np.float32), scale_dtype)
    else:
        scales = _rounded_up(np.abs(blocks).max(axis=1) / to.highest, scale_dtype)
    values = to.nearest(blocks * reciprocal(scales)[:, None])
    return QuantisedMatrix(values.reshape(inputs, outputs).astype(to.dtype), scales, blocks.shape[1])


def search_scales(matrix: Array, importance: Array, scale_dtype: DType) -> Array:
    """Return the scales of int4 blocks that give the least squared error, weighted by each input's importance."""
    blocks = matrix.reshape(-1, BLOCK_SIZE, matrix.shape[1])
    shares = importance.reshape(-1, BLOCK_SIZE)
    shares = shares / shares.sum(axis=1, keepdims=True)
    return np.stack([*map(_best_scales, blocks, shares)]).astype(scale_dtype)


def _best_scales(block: Array, shares: Array) -> Array:
    lowest = block.min(axis=0)
    highest = block.max(axis=0)
    # int4 has one more negative value than positive ones, which the scale's sign gives to the larger end.
    unit = block * reciprocal(np.where(highest > -lowest, -highest, -lowest))
    weighted = block * shares[:, None]
    scales = np.zeros_like(lowest)
    best_gain = np.full_like(lowest, -1)
    for level in TRIED_LEVELS:
        values = INT4_BLOCKS.nearest(unit * level)
        # The scale that fits these values best, by least squares, and how much of the error it removes.
        correlation = np.einsum("ij,ij->j", values, weighted)
        fitted = correlation * reciprocal(np.einsum("i,ij->j", shares, values * values))
        gain = fitted * correlation
        scales = np.where(gain <= best_gain, scales, fitted)
        best_gain = np.maximum(gain, best_gain)
    return np.asarray(scales)


def _rounded_up(scales: Array, dtype: DType) -> Array:
    """Round up, so that no value is clipped. A very small float16 has few digits."""
    scales = np.where(scales == 0, 1, scales)  # TensorRT refuses an 8-bit scale of 0
    rounded = scales.astype(dtype)
    return np.where(rounded.astype(np.float32) < scales, np.nextafter(rounded, np.array(np.inf, dtype)), rounded)


def reciprocal(scales: Array) -> Array:
    """Return 1 / scales in float32, and 0 for a block of zeros."""
    wide = scales.astype(np.float32)
    return np.asarray(np.divide(1, wide, out=np.zeros_like(wide), where=wide != 0))
