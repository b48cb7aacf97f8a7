"""The lowering of each attention op: how it gathers its queries, keys and values."""

import onnx_ir as ir

from kvplug.graph.toolkit import FLOAT, INT64, Builder
from kvplug.ops.schema import Call
from kvplug_export.lowering.attention import attend
from kvplug_export.lowering.layout import StepLayout, table_capacity
from kvplug_export.lowering.rows import dequantised, flat_cache, token_rows


def lower_xqa_attention(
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
    """Attend to the rows that are gathered from both caches."""
    attributes = call.attributes
    capacity = table_capacity(op, block_table, key_cache)
    step = StepLayout(op, op.size(query, 0), capacity, seq_lens, cu_seqlens_q, attributes["window"])
    slots = step.slots(block_table, key_cache)
    keys = dequantised(op, step.gather(flat_cache(op, key_cache), slots), attributes["k_scales"])
    values = dequantised(op, step.gather(flat_cache(op, value_cache), slots), attributes["v_scales"])
    heads = op.constant([attributes["num_heads"]]) if attributes["q_strides"] else op.size(query, 1)
    queries = token_rows(op, query, heads, op.size(key_cache, 3), attributes["q_strides"], attributes["q_offset"])
    return attend(op, call, step, queries, keys, values, tree_mask)


def lower_mla_decode(
    op: Builder,
    call: Call,
    q: ir.Value,
    latent_cache: ir.Value,
    block_table: ir.Value,
    seq_lens: ir.Value,
    cu_seqlens_q: ir.Value,
    tree_mask: ir.Value | None = None,
) -> list[ir.Value]:
    """Attend to one KV head, whose values are the first columns of its keys."""
    attributes = call.attributes
    capacity = table_capacity(op, block_table, latent_cache)
    step = StepLayout(op, op.size(q, 0), capacity, seq_lens, cu_seqlens_q, attributes["window"])
    rows = step.gather(flat_cache(op, latent_cache), step.slots(block_table, latent_cache))
    keys = dequantised(op, rows, [attributes["cache_scale"]])
    values = op("Slice", keys, [0], [attributes["latent_size"]], [3])
    return attend(op, call, step, op.cast(q, FLOAT), keys, values, tree_mask)


def lower_mla_prefill(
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
    """Attend to the packed keys, each followed by its rotary key from the cache."""
    attributes = call.attributes
    batch = op.size(block_table, 0)
    bounds = op.cast(cu_seqlens_k, INT64)
    starts = op("Slice", bounds, [0], batch)
    seq_lens = op("Sub", op("Slice", bounds, [1], op("Add", batch, 1)), starts)
    seq_lens.type = bounds.type
    capacity = op("Min", table_capacity(op, block_table, latent_cache), op.size(k_nope, 0))
    step = StepLayout(op, op.size(q, 0), capacity, seq_lens, cu_seqlens_q, attributes["window"])
    queries, packed_keys, packed_values = (
        dequantised(op, op.cast(rows, FLOAT), [attributes[scale]])
        for rows, scale in ((q, "q_scale"), (k_nope, "k_scale"), (v, "v_scale"))
    )

    cached = step.gather(flat_cache(op, latent_cache), step.slots(block_table, latent_cache, cache_offsets))
    row_size = op.size(latent_cache, 3)
    rotary_size = op("Sub", op.size(q, 2), op.size(k_nope, 2))
    rotary = op("Slice", cached, op("Sub", row_size, rotary_size), row_size, [3])
    rotary = dequantised(op, rotary, [attributes["cache_scale"]])
    rotary = op("Expand", rotary, op("Concat", op.size(k_nope, 1), rotary_size, axis=0))
    indices = op("Add", op("Unsqueeze", starts, [1]), step.positions)
    keys = op("Concat", step.gather(packed_keys, indices), rotary, axis=3)
    return attend(op, call, step, queries, keys, step.gather(packed_values, indices))
