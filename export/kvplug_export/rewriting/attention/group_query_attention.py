"""ONNX Runtime's `GroupQueryAttention`, with the norms and the rotary embedding that it can hold."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.nodes import Builder, Refusal, attribute, operand, optional, present
from kvplug_export.rewriting.analysis.interface import Cache
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.analysis.trace import Origin, Trace
from kvplug_export.rewriting.attention.fused import Fused
from kvplug_export.rewriting.attention.layer import Layer
from kvplug_export.rewriting.attention.masks import band, mask_array, read_window, visible_in
from kvplug_export.rewriting.expansions.fused_norms import rms_norm
from kvplug_export.rewriting.expansions.rotary_embedding import rotate
from kvplug_export.rewriting.op_kinds import check_known

LENGTHS, COS, SIN, POSITIONS, BIAS, SINKS, QUERY_NORM, KEY_NORM = 5, 7, 8, 9, 10, 11, 14, 15
ATTRIBUTES = {"num_heads", "kv_num_heads", "scale", "softcap", "causal", "smooth_softmax", "qk_output"}
ATTRIBUTES |= {"local_window_size", "sliding_window_cache", "do_rotary", "rotary_interleaved"}
ATTRIBUTES |= {"qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"}
# These have no effect on a float cache.
ATTRIBUTES |= {"k_quant_type", "v_quant_type", "kv_cache_bit_width"}


def read(node: ir.Node, caches: Mapping[ir.Value, Cache], steps: Steps) -> Layer:
    check_known(node, ATTRIBUTES, [*range(SINKS + 1), QUERY_NORM, KEY_NORM])
    fused = Fused(node, caches, steps, attribute(node, "num_heads"))
    if any(mask_array(node, trace, operand(node, LENGTHS)).ravel()[0] != trace.total - 1 for trace in steps.meant):
        raise Refusal(node, "is given lengths that are not those of its past and the step.")
    tables = [operand(node, COS), operand(node, SIN)] if attribute(node, "do_rotary") else []
    gains = present(optional(node, index) for index in (QUERY_NORM, KEY_NORM))
    if len(gains) == 1:
        raise Refusal(node, "has a norm for its queries or its keys, but not for both.")
    sinks = optional(node, SINKS)
    if any(steps.origin(value) != Origin.CONSTANT for value in present([*tables, *gains, sinks])):
        raise Refusal(node, "has rotary tables, norms or sinks that change with the step, as in LongRoPE.")
    if tables and (given := optional(node, POSITIONS)) is not None and steps.position_offset(given) != 0:
        raise Refusal(node, "rotates by something other than each token's position.")
    dtype, local = steps.first.spec(node.outputs[0]).dtype, max(attribute(node, "local_window_size", 0), 0)

    def visible(trace: Trace) -> Array:
        mask = visible_in(node, trace, optional(node, BIAS))
        return np.asarray(mask & band(trace, local)) if attribute(node, "causal", 1) else mask

    def operands(op: Builder, positions: ir.Value) -> Sequence[ir.Value]:
        *pair, values = fused.operands(op, positions)
        for index, gain in enumerate(gains):
            epsilon = attribute(node, f"{'qk'[index]}_norm_epsilon", attribute(node, "qk_norm_epsilon", 1e-6))
            pair[index] = rms_norm(op, pair[index], dtype, gain, dtype, epsilon)
        if tables:
            half, interleaved = steps.first.shape(tables[0])[1], attribute(node, "rotary_interleaved")
            pair = [rotate(op, rows, fused.key_size, tables, half, positions, interleaved) for rows in pair]
        return *pair, values

    # A smooth softmax has a sink of 0.
    smooth = np.zeros(fused.heads if attribute(node, "smooth_softmax") == 1 else 0)
    logits = smooth if sinks is None else steps.first.array(sinks)
    features = ["norms"] * bool(gains) + ["rotary"] * bool(tables)
    window = read_window(node, steps, visible)
    return fused.layer(operands, features, [*tables, *gains], window=window, sinks=logits.astype(float).tolist())
