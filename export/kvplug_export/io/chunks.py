"""Initializers that are computed and written a chunk at a time, so that none is ever whole in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array

CHUNK_SIZE = 2**22  # elements


class ChunkedTensor(ir.LazyTensor):
    """A tensor of whole-byte elements, which `chunks` yields as consecutive ranges of its first axis."""

    def __init__(self, chunks: Callable[[], Iterator[Array]], dtype: ir.DataType, shape: Sequence[int]) -> None:
        super().__init__(lambda: ir.Tensor(np.concatenate([*chunks()]).reshape(shape), dtype), dtype, ir.Shape(shape))
        self.chunks = chunks

    def tofile(self, file: BinaryIO) -> None:
        for chunk in self.chunks():
            file.write(np.ascontiguousarray(chunk).view(np.uint8).data)


def row_ranges(shape: Sequence[int], size: int = CHUNK_SIZE) -> Iterator[tuple[int, int]]:
    """Cut the first axis into ranges of at most `size` elements, or else of one row."""
    rows = max(1, size // max(1, math.prod(shape[1:])))
    for start in range(0, max(1, shape[0]), rows):
        yield start, min(start + rows, shape[0])


def chunks_of(tensor: ir.TensorProtocol) -> Iterator[Array]:
    if isinstance(tensor, ChunkedTensor):
        yield from tensor.chunks()
        return
    array = np.atleast_1d(tensor.numpy())
    for start, stop in row_ranges(array.shape):
        yield array[start:stop]


def converted(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ChunkedTensor:
    """Return a float tensor in another float type."""

    def chunks() -> Iterator[Array]:
        # NumPy has no direct conversion between the two 16-bit types.
        return (chunk.astype(np.float32, copy=False).astype(dtype.numpy()) for chunk in chunks_of(tensor))

    return ChunkedTensor(chunks, dtype, tensor.shape.numpy())
