"""MLAPrefill as attention over joined keys: the packed ones, and the rotary key from the cache."""

from typing import Any

import onnx_ir as ir

from kvplug.ops.schema import Call
from kvplug_export.lowering.attention import attend
from kvplug_export.lowering.gathering import cache_slots, cached_rows, live_rows, table_room
from kvplug_export.lowering.pieces import FLOAT, INT64, Builder, cast, scaled, size_of
from kvplug_export.lowering.visibility import StepLayout


def lower(
    op: Builder,
    call: Call,
    q: ir.Value,
    k_nope: ir.Value,
    v: ir.Value,
    latent_cache: ir.Value,
    block_table: ir.Value,
    cu_seqlens_q: ir.Value,
    cu_seqlens_k: ir.Value,
    cache_offsets: ir.Value | None = None,
) -> list[ir.Value]:
    given = call.attributes
    bounds, batch = cast(op, cu_seqlens_k, INT64), size_of(op, block_table, 0)
    firsts, ends = op.Slice(bounds, [0], batch), op.Slice(bounds, [1], op.Add(batch, 1))
    room = op.Min(table_room(op, block_table, latent_cache), size_of(op, k_nope, 0))
    step = StepLayout(op, size_of(op, q, 0), room, op.Sub(ends, firsts), cu_seqlens_q, given["window"])
    packed = op.Add(op.Unsqueeze(firsts, [1]), step.positions)

    def real(operand: ir.Value, scale: str) -> Any:
        return scaled(op, cast(op, operand, FLOAT), [given[scale]])

    slots = cache_slots(op, step, block_table, latent_cache, cache_offsets)
    rows = cached_rows(op, step, latent_cache, call.inputs["latent_cache"].dtype, slots)
    row_size, rotary_size = size_of(op, latent_cache, 3), op.Sub(size_of(op, q, 2), size_of(op, k_nope, 2))
    rotary = real(op.Slice(rows, op.Sub(row_size, rotary_size), row_size, [3]), "cache_scale")
    rotary = op.Expand(rotary, op.Concat(size_of(op, k_nope, 1), rotary_size, axis=0))
    keys = op.Concat(live_rows(op, step, real(k_nope, "k_scale"), packed), rotary, axis=3)
    return attend(op, call, step, real(q, "q_scale"), keys, live_rows(op, step, real(v, "v_scale"), packed))
