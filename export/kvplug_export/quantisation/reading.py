"""Reading a stored weight as float32, a part at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import Weight, tensor_of
from kvplug_export.io.chunks import row_ranges

Key = tuple[Any, ...]  # for each axis, a slice or an array of indices


@contextmanager
def opened(weight: Weight) -> Iterator[Callable[[Key], Array]]:
    """Yield a function that returns a part of the weight, as its reader sees it."""
    arrays = [tensor_of(part).numpy() for part in weight.parts]

    def read(key: Key) -> Array:
        part = _dequantised(weight, key[::-1] if weight.transposed else key, *arrays)
        return np.ascontiguousarray(part.T if weight.transposed else part)

    try:
        yield read
    finally:
        # A tensor would keep its file open, and its int4 values unpacked.
        arrays.clear()
        for tensor in map(tensor_of, weight.parts):
            if isinstance(tensor, ir.ExternalTensor):
                tensor.release()


def column_ranges(shape: tuple[int, ...]) -> Iterator[Key]:
    """Cut a matrix, or each of a stack, into parts that have all the inputs and some of the outputs."""
    *stack, inputs, outputs = shape
    for index in np.ndindex(*stack):
        for start, stop in row_ranges((outputs, inputs)):
            yield *(slice(expert, expert + 1) for expert in index), slice(None), slice(start, stop)


def read_whole(weight: Weight) -> Array:
    matrix = np.empty(weight.shape, np.float32)
    with opened(weight) as read:
        for key in column_ranges(weight.shape):
            matrix[key] = read(key)
    return matrix


def _dequantised(
    weight: Weight, key: Key, data: Array, scales: Array | None = None, zero_points: Array | None = None
) -> Array:
    def for_each_value(array: Array) -> Array:
        if not weight.block_size:
            shape = [-1 if axis == weight.axis else 1 for axis in range(data.ndim)]
            return np.broadcast_to(array.astype(np.float32).reshape(shape), data.shape)[key]
        blocks = np.arange(data.shape[weight.axis])[key[weight.axis]] // weight.block_size
        all_blocks = tuple(slice(None) if axis == weight.axis else part for axis, part in enumerate(key))
        return array[all_blocks].astype(np.float32).take(blocks, weight.axis)

    values = data[key].astype(np.float32)
    if zero_points is not None:
        values -= for_each_value(zero_points)
    if scales is not None:
        values *= for_each_value(scales)
    return values
