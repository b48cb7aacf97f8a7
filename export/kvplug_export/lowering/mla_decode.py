"""MLADecode as attention with one KV head, whose values are the start of its keys."""

import onnx_ir as ir

from kvplug.ops.schema import Call
from kvplug_export.lowering.attention import attend
from kvplug_export.lowering.gathering import cache_slots, cached_rows, table_room
from kvplug_export.lowering.pieces import FLOAT, Builder, cast, scaled, size_of
from kvplug_export.lowering.visibility import StepLayout


def lower(
    op: Builder,
    call: Call,
    q: ir.Value,
    latent_cache: ir.Value,
    block_table: ir.Value,
    seq_lens: ir.Value,
    cu_seqlens_q: ir.Value,
    tree_mask: ir.Value | None = None,
) -> list[ir.Value]:
    given = call.attributes
    room = table_room(op, block_table, latent_cache)
    step = StepLayout(op, size_of(op, q, 0), room, seq_lens, cu_seqlens_q, given["window"])
    slots = cache_slots(op, step, block_table, latent_cache)
    rows = cached_rows(op, step, latent_cache, call.inputs["latent_cache"].dtype, slots)
    keys = scaled(op, rows, [given["cache_scale"]])
    values = op.Slice(keys, [0], [given["latent_size"]], [3])
    return attend(op, call, step, cast(op, q, FLOAT), keys, values, tree_mask)
