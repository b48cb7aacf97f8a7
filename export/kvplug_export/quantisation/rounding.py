"""The formats of quantised weights, and rounding a matrix to the nearest values of one."""

from typing import NamedTuple

import numpy as np

from kvplug.dtypes import FLOAT8, INT8, Array, DType
from kvplug_export.quantisation.matrix import INT4, QuantisedMatrix

BLOCK_SIZE = 32


class Format(NamedTuple):
    """A symmetric format with 16-bit scales."""

    dtype: DType
    lowest: int
    highest: int
    block_size: int  # inputs that share a scale; with 0, all of them do

    def nearest(self, scaled: Array) -> Array:
        """Return the nearest value of the format to each number, as float32."""
        clipped = np.clip(scaled, self.lowest, self.highest)
        return np.asarray(clipped.astype(FLOAT8).astype(np.float32) if self.dtype == FLOAT8 else np.rint(clipped))


INT4_BLOCKS = Format(INT4, -8, 7, BLOCK_SIZE)
# Without -128, a kernel can move a weight's sign to the activation.
INT8_BLOCKS = Format(INT8, -127, 127, BLOCK_SIZE)
INT8_COLUMNS = Format(INT8, -127, 127, 0)
FP8_COLUMNS = Format(FLOAT8, -448, 448, 0)


def round_to_nearest(matrix: Array, to: Format, scale_dtype: DType) -> QuantisedMatrix:
    """Quantise a float32 `[inputs, outputs]` matrix, with scales that just cover each block."""
    inputs, outputs = matrix.shape
    blocks = matrix.reshape(-1, to.block_size or inputs, outputs)
    # int4 has one more negative value than positive ones, which a scale's sign gives to the larger end.
    scales = extremes(blocks) / to.lowest if to.dtype == INT4 else np.abs(blocks).max(axis=1) / to.highest
    scales = scales.astype(scale_dtype)
    values = to.nearest(blocks * reciprocal(scales)[:, None])
    return QuantisedMatrix(values.reshape(inputs, outputs).astype(to.dtype), scales, blocks.shape[1])


def extremes(blocks: Array) -> Array:
    """Return the value of the largest magnitude in each of `[blocks, block size, outputs]`."""
    lowest = blocks.min(axis=1)
    highest = blocks.max(axis=1)
    return np.where(highest > -lowest, highest, lowest)


def reciprocal(scales: Array) -> Array:
    """Return 1 / scales in float32, and 0 for a block of zeros."""
    wide = scales.astype(np.float32)
    return np.asarray(np.divide(1, wide, out=np.zeros_like(wide), where=wide != 0))
