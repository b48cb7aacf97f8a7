"""ONNX's own `Attention`, from opset 23."""

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import attribute, check_supported, operand, optional
from kvplug_export.rewriting.analysis import Steps, Trace
from kvplug_export.rewriting.attention.fused import FusedAttention
from kvplug_export.rewriting.attention.layer import Layer
from kvplug_export.rewriting.attention.masks import read_window, visible_in

ATTRIBUTES = {
    *("is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap", "softmax_precision"),
    *("qk_matmul_output_mode", "left_window_size", "right_window_size"),
}


def read(node: ir.Node, steps: Steps) -> Layer:
    check_supported(node, ATTRIBUTES, range(6))
    shape = steps.first.shape(operand(node, 0))
    fused = FusedAttention(node, steps, shape[1] if len(shape) == 4 else attribute(node, "q_num_heads"))
    left = attribute(node, "left_window_size", -1)
    right = 0 if attribute(node, "is_causal") else attribute(node, "right_window_size", -1)

    def visible(trace: Trace) -> Array:
        # Without a past of its own, the op counts queries from key 0, whatever came before them.
        queries = trace.positions if fused.has_past else np.arange(trace.tokens)
        ahead = np.arange(trace.total) - queries[:, None]
        inside = ((ahead <= right) | (right < 0)) & ((-ahead <= left) | (left < 0))
        return np.asarray(inside & visible_in(node, trace, optional(node, 3)))

    return fused.layer(window=read_window(node, steps, visible))
