"""A matrix of 8-bit values, `[outputs, inputs]`, with a scale for each tile of it."""

import numpy as np
import torch

from kvplug.dtypes import FLOAT8, INT8, Array, DType
from kvplug_export.hf.checkpoint.lazy import LazyTensor, RefusalError
from kvplug_export.hf.checkpoint.schemes.packing import as_array
from kvplug_export.hf.checkpoint.schemes.scheme import SCALE_TYPES, Parts, ceil_div
from kvplug_export.hf.checkpoint.schemes.weight import QuantisedWeight

VALUE_TYPES = {torch.int8: INT8, torch.float8_e4m3fn: FLOAT8}
Tile = tuple[int, int]  # outputs and inputs


class TiledWeight(QuantisedWeight):
    """A tile is the whole matrix, a row, a group within a row, or a block. Its rows each get a copy of its scale."""

    def __init__(
        self, parts: Parts, data: LazyTensor, shape: tuple[int, int], value_type: DType, tile: Tile, scales: str
    ) -> None:
        super().__init__(parts.weight, shape, value_type, min(tile[1], shape[1]))
        self._data = data
        self._tile_rows = tile[0]
        self.grid = (ceil_div(self.outputs, tile[0]), ceil_div(self.inputs, tile[1]))
        self._scales = parts.take(scales, SCALE_TYPES, *self.grid)
        self.zeros: LazyTensor | None = None

    def values(self, outputs: slice) -> Array:
        return as_array(self._data.read(outputs))

    def scales(self, outputs: slice) -> Array:
        return self.by_output(as_array(self._scales.read()), outputs)

    def zero_points(self, outputs: slice) -> Array | None:
        if self.zeros is None:
            return None
        zero_points = self.by_output(as_array(self.zeros.read()), outputs)
        if zero_points.dtype == FLOAT8 and zero_points.astype(np.float32).any():
            raise RefusalError(f"{self.name} is in FP8 with zero points, which ONNX does not allow.")
        return zero_points

    def by_output(self, tiles: Array, outputs: slice) -> Array:
        return tiles.reshape(self.grid)[np.arange(self.outputs)[outputs] // self._tile_rows]


def is_quantised(parts: Parts) -> bool:
    """Whether a module's `weight` is stored in 8 bits."""
    return parts.has("weight") and parts.peek("weight").dtype.itemsize == 1


def matrix_shape(parts: Parts) -> tuple[int, int]:
    outputs, inputs = parts.sizes("weight", axes=2)
    return outputs, inputs


def take_tiled(parts: Parts, stored_type: torch.dtype, tile: Tile, scales: str = "weight_scale") -> TiledWeight:
    shape = matrix_shape(parts)
    data = parts.take("weight", (stored_type,), *shape)
    return TiledWeight(parts, data, shape, VALUE_TYPES[stored_type], tile, scales)


def block_tile(block: object) -> Tile:
    """Read the size of a block from the settings."""
    match block:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise RefusalError(f"its block size is {block!r}, but must be two positive integers.")
