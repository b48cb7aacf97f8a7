"""ReshapeAndCache as a ScatterND into a copy of the cache."""

from typing import Any

import onnx_ir as ir

from kvplug.dtypes import QUANTISED_RANGE
from kvplug.ops.schema import Call
from kvplug_export.lowering.pieces import INT64, Builder, cast, count_to, flat_cache, per_head, size_of, token_rows


def lower(
    op: Builder,
    call: Call,
    key: ir.Value,
    key_cache: ir.Value,
    slot_mapping: ir.Value,
    value: ir.Value | None = None,
    value_cache: ir.Value | None = None,
) -> list[ir.Value]:
    # ScatterND cannot skip a token. So each has a spare row in front of the cache, where a negative slot sends it.
    slots, tokens = cast(op, slot_mapping, INT64), size_of(op, slot_mapping, 0)
    targets = op.Unsqueeze(op.Where(op.Less(slots, 0), count_to(op, tokens), op.Add(slots, tokens)), [1])
    dtype = ir.DataType.from_numpy(call.inputs["key_cache"].dtype)

    def written(side: str, new: ir.Value, cache: ir.Value) -> Any:
        strides, offset, scales = (call.attributes[f"{side}_{name}"] for name in ("strides", "offset", "scales"))
        rows = token_rows(op, new, size_of(op, cache, 2), size_of(op, cache, 3), strides, offset)
        if limits := QUANTISED_RANGE.get(dtype.numpy()):
            rows = op.Div(rows, per_head(op, scales))
            is_nan = op.IsNaN(rows)
            clipped = op.Clip(rows, *limits)
            rows = op.Where(is_nan, 0.0, op.Round(clipped)) if dtype.is_integer() else op.Where(is_nan, rows, clipped)
        flat = flat_cache(op, cache, dtype)
        rows = cast(op, rows, flat.dtype)
        scattered = op.ScatterND(op.Concat(rows, flat, axis=0), targets, rows)
        kept = op.Slice(scattered, tokens, size_of(op, scattered, 0), [0])
        return cast(op, op.Reshape(kept, op.Shape(cache), allowzero=1), dtype)

    if value is None or value_cache is None:
        return [written("k", key, key_cache)]
    return [written("k", key, key_cache), written("v", value, value_cache)]
