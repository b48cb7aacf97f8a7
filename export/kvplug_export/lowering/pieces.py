"""What the lowerings share. No shape in them depends on a tensor's values."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
NEGATIVE_INFINITY = float("-inf")

# onnxscript's OpBuilder makes up its methods as they are called.
Builder = Any


def size_of(op: Builder, tensor: ir.Value, axis: int) -> Any:
    """As a tensor of one element."""
    return op.Shape(tensor, start=axis, end=axis + 1)


def count_to(op: Builder, size: ir.Value) -> Any:
    return op.Range(0, op.Squeeze(size), 1)


def reshape(op: Builder, tensor: ir.Value, *sizes: ir.Value | int) -> Any:
    shape = op.Concat(*([size] if isinstance(size, int) else size for size in sizes), axis=0)
    return op.Reshape(tensor, shape, allowzero=1)


def cast(op: Builder, tensor: ir.Value, dtype: ir.DataType) -> Any:
    return tensor if tensor.dtype == dtype else op.Cast(tensor, to=dtype)


def per_head(op: Builder, values: Sequence[float]) -> Any:
    """Broadcasts over `[..., heads, size]`."""
    return op.Unsqueeze(op.Constant(value_floats=list(values)), [1])


def scaled(op: Builder, rows: ir.Value, scales: Sequence[float]) -> Any:
    return rows if set(scales) == {1} else op.Mul(rows, per_head(op, scales))


def token_rows(
    op: Builder, buffer: ir.Value, heads: ir.Value, size: ir.Value, strides: Sequence[int] | None, offset: int
) -> Any:
    """`[tokens, heads, size]` in float32."""
    rows = cast(op, buffer, FLOAT)
    if strides is None:
        return rows
    token = op.Unsqueeze(op.Mul(count_to(op, size_of(op, buffer, 0)), strides[0]), [1, 2])
    head = op.Unsqueeze(op.Mul(count_to(op, heads), strides[1]), [1])
    return op.Gather(op.Reshape(rows, [-1]), op.Add(op.Add(token, head), op.Add(count_to(op, size), offset)))


def flat_cache(op: Builder, cache: ir.Value, dtype: ir.DataType) -> Any:
    """`[slots, kv_heads, size]`. Few ops take float8 or bfloat16, so those become float32, which holds them exactly."""
    movable = cast(op, cache, FLOAT if dtype in (ir.DataType.FLOAT8E4M3FN, ir.DataType.BFLOAT16) else dtype)
    return reshape(op, movable, op.Mul(size_of(op, cache, 0), size_of(op, cache, 1)), op.Shape(cache, start=2))
