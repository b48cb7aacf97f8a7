"""ReshapeAndCache as a ScatterND into a copy of the cache."""

import onnx_ir as ir

from kvplug.dtypes import QUANTISED_RANGE
from kvplug.graph.toolkit import FLOAT, INT64, Builder
from kvplug.ops.schema import Call
from kvplug_export.lowering.rows import flat_cache, per_head, token_rows


def lower_reshape_and_cache(
    op: Builder,
    call: Call,
    key: ir.Value,
    key_cache: ir.Value,
    slot_mapping: ir.Value,
    value: ir.Value | None = None,
    value_cache: ir.Value | None = None,
) -> list[ir.Value]:
    # ScatterND cannot skip a token. So each has a spare row in front of the cache, where a negative slot sends it.
    tokens = op.size(slot_mapping, 0)
    slots = op.cast(slot_mapping, INT64)
    targets = op("Unsqueeze", op("Where", op("Less", slots, 0), op.arange(tokens), op("Add", slots, tokens)), [1])
    dtype = ir.DataType.from_numpy(call.inputs["key_cache"].dtype)

    def write(side: str, new: ir.Value, cache: ir.Value) -> ir.Value:
        strides, offset, scales = (call.attributes[f"{side}_{name}"] for name in ("strides", "offset", "scales"))
        rows = token_rows(op, new, op.size(cache, 2), op.size(cache, 3), strides, offset)
        if limits := QUANTISED_RANGE.get(dtype.numpy()):
            rows = op("Div", rows, per_head(scales))
            clipped = op("Clip", rows, *limits)
            if dtype.is_integer():
                rows = op("Where", op("IsNaN", rows), 0.0, op("Round", clipped))
            else:
                rows = op("Where", op("IsNaN", rows), rows, clipped)
        flat = flat_cache(op, cache)
        rows = op.cast(rows, flat.dtype or dtype, FLOAT)
        scattered = op("ScatterND", op("Concat", rows, flat, axis=0), targets, rows)
        kept = op("Slice", scattered, tokens, op.size(scattered, 0), [0])
        return op.cast(op("Reshape", kept, op("Shape", cache), allowzero=1), dtype, flat.dtype)

    if value is None or value_cache is None:
        return [write("k", key, key_cache)]
    return [write("k", key, key_cache), write("v", value, value_cache)]
