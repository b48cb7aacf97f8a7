"""Each sequence's keys or values, as float32 `[batch, room, kv_heads, size]`."""

from typing import Any

import onnx_ir as ir

from kvplug.dtypes import DType
from kvplug_export.lowering.pieces import FLOAT, INT64, Builder, cast, flat_cache, size_of
from kvplug_export.lowering.visibility import StepLayout


def table_room(op: Builder, block_table: ir.Value, cache: ir.Value) -> Any:
    return op.Mul(size_of(op, block_table, 1), size_of(op, cache, 1))


def live_rows(op: Builder, step: StepLayout, rows: ir.Value, indices: ir.Value) -> Any:
    """Unused indices may be wild. Their rows become 0, since a zero weight would not stop a NaN."""
    gathered = op.Gather(rows, op.Where(step.live, indices, 0))
    return op.Where(op.Unsqueeze(step.live, [2, 3]), cast(op, gathered, FLOAT), 0.0)


def cache_slots(
    op: Builder, step: StepLayout, block_table: ir.Value, cache: ir.Value, offsets: ir.Value | None = None
) -> Any:
    """`[batch, room]`. `offsets` are the positions of the sequences' first keys."""
    positions, block_size = step.positions, size_of(op, cache, 1)
    if offsets is not None:
        positions = op.Add(positions, op.Unsqueeze(cast(op, offsets, INT64), [1]))
    positions = op.Where(step.live, positions, 0)
    blocks = op.GatherElements(cast(op, block_table, INT64), op.Div(positions, block_size), axis=1)
    return op.Add(op.Mul(blocks, block_size), op.Mod(positions, block_size))


def cached_rows(op: Builder, step: StepLayout, cache: ir.Value, dtype: DType, slots: ir.Value) -> Any:
    return live_rows(op, step, flat_cache(op, cache, ir.DataType.from_numpy(dtype)), slots)
