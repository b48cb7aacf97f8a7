"""Causal convolutions: ONNX's and ONNX Runtime's fused ops, and `Conv(Concat(past, new))`."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import Builder, Refusal, attribute, check_supported, kind, name_of, operand, optional, readers
from kvplug.graph.toolkit.op_tables import VARLEN_CONV
from kvplug_export.rewriting.analysis import Origin, State, Steps, Trace
from kvplug_export.rewriting.recurrent.layer import CONV, Recurrence, RecurrenceReport
from kvplug_export.rewriting.recurrent.options import check_bounds, check_defaults, choice
from kvplug_export.rewriting.recurrent.rows import to_rows

DEFAULTS = {
    **dict.fromkeys(("state_window", "state_update_capacity", "state_length", "delta_offset"), 0),
    **dict.fromkeys(("input_channels", "input_channel_offset"), 0),
    "ndim": 1,
    "group_size": 1,
    "state_channels_last": -1,
}
HAS_SILU = {"none": False, "silu": True, "swish": True}


def read_fused(state: State, steps: Steps) -> Recurrence:
    node = state.updater
    is_varlen = kind(node) == VARLEN_CONV
    check_supported(node, {"activation", "dilation", "channels_last", *DEFAULTS}, range(5 if is_varlen else 4))
    check_defaults(node, DEFAULTS)
    if is_varlen:
        check_bounds(node, operand(node, 2), steps)
    bias = optional(node, 3 if is_varlen else 2)
    silu = choice(node, "activation", HAS_SILU, "none")
    dilation = attribute(node, "dilation", 1)
    return _layer(node, node.op_type, operand(node, 0), node.outputs[0], bias, silu, dilation, steps)


def read_decomposed(state: State, steps: Steps) -> Recurrence:
    """Read a depthwise Conv over Concat(past, new), of whose result the step's own positions are kept."""
    concat = state.updater
    joined = concat.outputs[0]
    node = next(item for item in readers(joined) if kind(item) == "Conv")
    if len(state.shape) != 2 or len(concat.inputs) != 2 or attribute(concat, "axis") not in (-1, 2):
        raise Refusal(concat, f"does not append the step's inputs to '{state.past.name}', [batch, channels, inputs].")
    if attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID") or attribute(node, "strides", [1])[0] != 1:
        raise Refusal(node, "has a stride or automatic padding, so it is not a causal convolution.")
    kept = state.shape[1]
    dilation = attribute(node, "dilations", [1])[0]
    history = (steps.first.shape(operand(node, 1))[-1] - 1) * dilation
    slices = []
    output = node.outputs[0]
    while len(following := readers(output)) == 1 and _slices_positions(following[0], steps):
        slices.append(following[0])
        output = following[0].outputs[0]

    for trace in steps.near:
        tokens = trace.shape(joined)[2] - kept
        # Each result is labelled with the place in the Concat of the newest input that it sees.
        newest = _places(node.outputs[0], trace) + history - attribute(node, "pads", [0])[0]
        for item in slices:
            (newest,) = trace.run(item, {operand(item, 0): newest})
        if kept < history or newest[0, 0].tolist() != list(range(kept, kept + tokens)):
            raise Refusal(node, "is not causal: a token's result does not come from it and the inputs just before it.")
        keeper = state.updated.producer()
        assert keeper is not None
        (left,) = trace.run(keeper, {joined: _places(joined, trace)})
        if left.shape[1:] != state.shape or left[0, 0].tolist() != list(range(tokens, tokens + kept)):
            raise Refusal(keeper, f"does not keep the last {kept} inputs as the next '{state.past.name}'.")
    return _layer(node, "Concat, Conv", operand(concat, 1), output, optional(node, 2), False, dilation, steps)


def _slices_positions(node: ir.Node, steps: Steps) -> bool:
    if kind(node) != "Slice" or (axes := optional(node, 3)) is None:
        return False
    return steps.first.array(axes).tolist() in ([2], [-1])


def _places(value: ir.Value, trace: Trace) -> Array:
    """Return an array of the value's shape that holds each element's place on the last axis."""
    shape = trace.shape(value)
    return np.broadcast_to(np.arange(shape[-1]), shape)


def _layer(
    node: ir.Node,
    found: str,
    source: ir.Value,
    output: ir.Value,
    bias: ir.Value | None,
    silu: bool,
    dilation: int,
    steps: Steps,
) -> Recurrence:
    trace = steps.first
    weight = operand(node, 1)
    if any(value is not None and steps.origin(value) != Origin.CONSTANT for value in (weight, bias)):
        raise Refusal(node, "has weights that are not constant.")
    channels, *_, taps = shape = trace.shape(weight)
    if math.prod(shape) != channels * taps or taps < 2 or trace.spec(source).size != trace.tokens * channels:
        raise Refusal(node, f"has weights of {list(shape)}, but the op is depthwise, over at least 2 tokens.")
    dtype = trace.spec(source).dtype

    def operands(op: Builder) -> Mapping[str, ir.Value]:
        given = {
            "input": to_rows(op, source, [channels], dtype, steps),
            "weight": op.constant(trace.array(weight).reshape(channels, taps)),
        }
        return given if bias is None else given | {"bias": op.constant(trace.array(bias))}

    slot_shape = ((taps - 1) * dilation, channels)
    report = RecurrenceReport(name_of(node), found, CONV, slot_shape, {"silu": int(silu), "dilation": dilation})
    return Recurrence(report, [source], operands, output, dtype)
