"""ONNX Runtime's `MultiHeadAttention`."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import Builder, Refusal, attribute, check_supported, optional
from kvplug_export.rewriting.analysis import StepFailure, Steps, Trace
from kvplug_export.rewriting.attention.fused import FusedAttention
from kvplug_export.rewriting.attention.layer import Layer
from kvplug_export.rewriting.attention.masks import causal_mask, mask_array, read_window, visible_in

BIAS, PADDING, ATTENTION_BIAS = range(3, 6)  # the indices of these inputs


def read(node: ir.Node, steps: Steps) -> Layer:
    check_supported(node, {"num_heads", "scale", "unidirectional", "mask_filter_value"}, range(8))
    fused = FusedAttention(node, steps, attribute(node, "num_heads"))
    bias = None if (value := optional(node, BIAS)) is None else steps.constant(value)
    if value is not None and (bias is None or not fused.has_past):
        raise Refusal(node, "has a bias that is not a constant for the step's own queries, keys and values.")

    def visible(trace: Trace) -> Array:
        mask = visible_in(node, trace, optional(node, ATTENTION_BIAS))
        if attribute(node, "unidirectional"):
            if not fused.has_past and trace.past and trace.tokens > 1:
                raise StepFailure(node, "has no past of its own, so it counts several queries from key 0.")
            mask = mask & causal_mask(trace)
        if (padding := optional(node, PADDING)) is not None:
            keys = mask_array(node, trace, padding)
            mask = mask & (np.arange(trace.total) < keys[0] if keys.ndim == 1 else keys > 0)
        return mask

    def operands(op: Builder, positions: ir.Value) -> Sequence[ir.Value]:
        unbiased = fused.operands(op, positions)
        if bias is None:
            return unbiased
        parts = np.split(bias, np.array([1, 2]) * fused.heads * fused.key_size)
        return [op("Add", rows, part.reshape(fused.heads, -1)) for rows, part in zip(unbiased, parts, strict=True)]

    return fused.layer(operands, window=read_window(node, steps, visible))
