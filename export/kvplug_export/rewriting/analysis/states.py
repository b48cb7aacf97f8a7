"""Identifying the source graph's recurrent states: inputs of a fixed size that each step replaces."""

from typing import NamedTuple

import onnx_ir as ir

from kvplug.graph.toolkit import Refusal, attribute, constant_of, kind, operand, optional, readers
from kvplug.graph.toolkit.op_tables import STATE_INPUT
from kvplug_export.rewriting.analysis.declarations import dims, dtype_of


class State(NamedTuple):
    past: ir.Value
    present: ir.Value  # the graph's output
    shape: tuple[int, ...]  # for one sequence, without the batch
    updater: ir.Node  # a fused op, the Concat before a Conv, or the Mul that decays a matrix
    updated: ir.Value  # `present`, before any cast


def find_states(graph: ir.Graph) -> list[State]:
    states = [state for value in graph.inputs if (state := _as_state(value))]
    updaters = {state.updater for state in states}
    for node in graph:
        if kind(node) in STATE_INPUT and node not in updaters:
            raise Refusal(node, "has no state that is both an input and an output of the graph.")
    return states


def _as_state(past: ir.Value) -> State | None:
    value = past
    while len(nodes := readers(value)) == 1 and kind(nodes[0]) == "Cast":
        value = nodes[0].outputs[0]
    if len(nodes) != 1 or len(dims(past)) < 3 or not dtype_of(past).is_floating_point():
        return None
    node = nodes[0]
    shape = dims(past)[1:]
    following = readers(node.outputs[0])
    if kind(node) in STATE_INPUT and optional(node, STATE_INPUT[kind(node)]) is value:
        candidates = list(node.outputs[1:2])
    elif kind(node) == "Concat" and (convolutions := [item for item in following if kind(item) == "Conv"]):
        candidates = [item.outputs[0] for item in following if kind(item) == "Slice"]
        shape[-1] = shape[-1] or _kept_inputs(convolutions[0])
    elif kind(node) == "Mul":
        candidates = [item.outputs[0] for item in following if kind(item) == "Add"]
    else:
        return None
    for updated in candidates:
        if (present := _graph_output(updated)) is not None:
            if None in shape:
                raise Refusal(node, f"has the state '{past.name}', whose size is not fixed: {past.shape}.")
            return State(past, present, tuple(filter(None, shape)), node, updated)
    return None


def _kept_inputs(convolution: ir.Node) -> int | None:
    """Return the length of a state that declares none. transformers keeps one more input than is needed, and slices."""
    if (weight := constant_of(operand(convolution, 1))) is None:
        return None
    history: int = (weight.shape.numpy()[-1] - 1) * attribute(convolution, "dilations", [1])[0]
    is_sliced = any(kind(node) == "Slice" for node in readers(convolution.outputs[0]))
    return history + 1 if is_sliced else history


def _graph_output(value: ir.Value) -> ir.Value | None:
    """Return the output of the graph that is the value or a copy of it."""
    copies = [value]
    for copy in copies:
        if copy.is_graph_output():
            return copy
        copies += [node.outputs[0] for node in readers(copy) if kind(node) in ("Cast", "Identity")]
    return None
