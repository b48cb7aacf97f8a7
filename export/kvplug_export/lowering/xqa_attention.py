"""XQAAttention as attention over the rows gathered from both caches."""

import onnx_ir as ir

from kvplug.ops.schema import Call
from kvplug_export.lowering.attention import attend
from kvplug_export.lowering.gathering import cache_slots, cached_rows, table_room
from kvplug_export.lowering.pieces import Builder, scaled, size_of, token_rows
from kvplug_export.lowering.visibility import StepLayout


def lower(
    op: Builder,
    call: Call,
    query: ir.Value,
    key_cache: ir.Value,
    value_cache: ir.Value,
    block_table: ir.Value,
    seq_lens: ir.Value,
    cu_seqlens_q: ir.Value,
    tree_mask: ir.Value | None = None,
) -> list[ir.Value]:
    given, dtype = call.attributes, call.inputs["key_cache"].dtype
    room = table_room(op, block_table, key_cache)
    step = StepLayout(op, size_of(op, query, 0), room, seq_lens, cu_seqlens_q, given["window"])
    slots = cache_slots(op, step, block_table, key_cache)
    keys = scaled(op, cached_rows(op, step, key_cache, dtype, slots), given["k_scales"])
    values = scaled(op, cached_rows(op, step, value_cache, dtype, slots), given["v_scales"])
    heads = op.Constant(value_ints=[given["num_heads"]]) if given["q_strides"] else size_of(op, query, 1)
    queries = token_rows(op, query, heads, size_of(op, key_cache, 3), given["q_strides"], given["q_offset"])
    return attend(op, call, step, queries, keys, values, tree_mask)
