"""ONNX Runtime's `MultiHeadAttention`."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.nodes import Builder, Refusal, attribute, optional
from kvplug_export.rewriting.analysis.interface import Cache
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.analysis.trace import StepFailure, Trace
from kvplug_export.rewriting.attention.fused import Fused
from kvplug_export.rewriting.attention.layer import Layer
from kvplug_export.rewriting.attention.masks import band, mask_array, read_window, visible_in
from kvplug_export.rewriting.op_kinds import check_known

BIAS, PADDING, ATTENTION_BIAS = 3, 4, 5


def read(node: ir.Node, caches: Mapping[ir.Value, Cache], steps: Steps) -> Layer:
    check_known(node, {"num_heads", "scale", "unidirectional", "mask_filter_value"}, range(8))
    fused = Fused(node, caches, steps, attribute(node, "num_heads"))
    bias = None if (value := optional(node, BIAS)) is None else steps.constant(value)
    if value is not None and (bias is None or not fused.has_past):
        raise Refusal(node, "has a bias that is not a constant for the step's own queries, keys and values.")

    def visible(trace: Trace) -> Array:
        mask = visible_in(node, trace, optional(node, ATTENTION_BIAS))
        if attribute(node, "unidirectional"):
            if not fused.has_past and trace.past and trace.tokens > 1:
                raise StepFailure(node, "has no past of its own, so it counts several queries from key 0.")
            mask = mask & band(trace)
        if (padding := optional(node, PADDING)) is not None:
            keys = mask_array(node, trace, padding)
            mask = mask & (np.arange(trace.total) < keys[0] if keys.ndim == 1 else keys > 0)
        return mask

    def operands(op: Builder, positions: ir.Value) -> Sequence[ir.Value]:
        plain = fused.operands(op, positions)
        if bias is None:
            return plain
        parts = np.split(bias, np.array([1, 2]) * fused.heads * fused.key_size)
        return [op("Add", rows, part.reshape(fused.heads, -1)) for rows, part in zip(plain, parts, strict=True)]

    return fused.layer(operands, window=read_window(node, steps, visible))
