"""Reading the rows of activations and caches, as the lowered ops need them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import Builder


def per_head(scales: Sequence[float]) -> Array:
    """Return a constant that broadcasts over `[..., heads, size]`."""
    return np.array(scales, np.float32)[:, None]


def dequantised(op: Builder, rows: ir.Value, scales: Sequence[float]) -> ir.Value:
    """Multiply float32 rows by one scale, or by one for each head."""
    return rows if set(scales) == {1} else op("Mul", rows, per_head(scales))


def token_rows(
    op: Builder, buffer: ir.Value, heads: ir.Value, size: ir.Value, strides: Sequence[int] | None, offset: int
) -> ir.Value:
    """Return a possibly strided input as dense float32 `[tokens, heads, size]`."""
    rows = op.cast(buffer, ir.DataType.FLOAT)
    if strides is None:
        return rows
    token = op("Unsqueeze", op("Mul", op.arange(op.size(buffer, 0)), strides[0]), [1, 2])
    head = op("Unsqueeze", op("Mul", op.arange(heads), strides[1]), [1])
    indices = op("Add", op("Add", token, head), op("Add", op.arange(size), offset))
    return op("Gather", op("Reshape", rows, [-1]), indices)


def flat_cache(op: Builder, cache: ir.Value) -> ir.Value:
    """Return a cache as `[slots, kv_heads, size]`. Few ops take float8 or bfloat16, so those become float32."""
    needs_cast = cache.dtype in (ir.DataType.FLOAT8E4M3FN, ir.DataType.BFLOAT16)
    movable = op.cast(cache, ir.DataType.FLOAT) if needs_cast else cache
    flat = op.reshape(movable, op("Mul", op.size(cache, 0), op.size(cache, 1)), op("Shape", cache, start=2))
    flat.type = movable.type
    return flat
