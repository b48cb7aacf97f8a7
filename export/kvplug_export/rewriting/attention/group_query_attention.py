"""ONNX Runtime's `GroupQueryAttention`, with the norms and the rotary embedding that it can hold."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import Builder, Refusal, attribute, check_supported, operand, optional, present
from kvplug_export.rewriting.analysis import Origin, Steps, Trace
from kvplug_export.rewriting.attention.fused import FusedAttention
from kvplug_export.rewriting.attention.layer import Layer
from kvplug_export.rewriting.attention.masks import causal_mask, mask_array, read_window, visible_in
from kvplug_export.rewriting.expansions.rotary import own_rows
from kvplug_export.rewriting.subgraphs import rms_norm, rotate

# The indices of its inputs.
LENGTHS = 5
COS, SIN, POSITIONS, BIAS, SINKS = range(7, 12)
QUERY_NORM, KEY_NORM = range(14, 16)
ATTRIBUTES = {
    *("num_heads", "kv_num_heads", "scale", "softcap", "causal", "smooth_softmax", "qk_output"),
    *("local_window_size", "sliding_window_cache", "do_rotary", "rotary_interleaved"),
    *("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
    *("k_quant_type", "v_quant_type", "kv_cache_bit_width"),  # which have no effect on a float cache
}


def read(node: ir.Node, steps: Steps) -> Layer:
    check_supported(node, ATTRIBUTES, [*range(SINKS + 1), QUERY_NORM, KEY_NORM])
    fused = FusedAttention(node, steps, attribute(node, "num_heads"))
    if any(mask_array(node, trace, operand(node, LENGTHS)).ravel()[0] != trace.total - 1 for trace in steps.supported):
        raise Refusal(node, "is given lengths that are not those of its past and the step.")
    tables = [operand(node, COS), operand(node, SIN)] if attribute(node, "do_rotary") else []
    norms = present(optional(node, index) for index in (QUERY_NORM, KEY_NORM))
    if len(norms) == 1:
        raise Refusal(node, "has a norm for its queries or its keys, but not for both.")
    sinks = optional(node, SINKS)
    own = own_rows(tables, optional(node, POSITIONS), steps.packed) if tables else []
    stored = [] if own else tables
    if any(steps.origin(value) != Origin.CONSTANT for value in present([*stored, *norms, sinks])):
        raise Refusal(node, "has rotary tables, norms or sinks that change with the step, as in LongRoPE.")
    if stored and (given := optional(node, POSITIONS)) is not None and steps.position_offset(given) != 0:
        raise Refusal(node, "rotates by something other than each token's position.")
    dtype = steps.first.spec(node.outputs[0]).dtype

    def visible(trace: Trace) -> Array:
        mask = visible_in(node, trace, optional(node, BIAS))
        window = max(attribute(node, "local_window_size", 0), 0)
        return np.asarray(mask & causal_mask(trace, window)) if attribute(node, "causal", 1) else mask

    def operands(op: Builder, positions: ir.Value) -> Sequence[ir.Value]:
        *pair, values = fused.operands(op, positions)
        for index, weight in enumerate(norms):
            epsilon = attribute(node, f"{'qk'[index]}_norm_epsilon", attribute(node, "qk_norm_epsilon", 1e-6))
            pair[index] = rms_norm(op, pair[index], dtype, weight, dtype, epsilon)
        if tables:
            half = steps.first.shape(tables[0])[1]
            angles = [op("Unsqueeze", rows, [1]) for rows in own]
            angles += [op("Gather", table, op("Reshape", positions, [-1, 1])) for table in stored]
            interleaved = attribute(node, "rotary_interleaved")
            pair = [rotate(op, rows, fused.key_size, angles, half, interleaved) for rows in pair]
        return *pair, values

    # A smooth softmax has a sink of 0.
    smooth = np.zeros(fused.heads if attribute(node, "smooth_softmax") == 1 else 0)
    logits = smooth if sinks is None else steps.first.array(sinks)
    features = [name for name, inputs in (("norms", norms), ("rotary", tables)) if inputs]
    window = read_window(node, steps, visible)
    return fused.layer(operands, features, [*own, *stored, *norms], window=window, sinks=logits.astype(float).tolist())
