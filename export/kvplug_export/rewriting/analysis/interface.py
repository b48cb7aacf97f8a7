"""Identifying the source graph's inputs and outputs: token ids, masks, positions, caches and logits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.graph.toolkit import MATMULS, PAST_INPUT, Refusal, attribute, kind, producer_of, readers

ATTENTION = {"Softmax", "com.microsoft.Attention", *PAST_INPUT}


class Cache(NamedTuple):
    """One layer's keys, or its values."""

    past: ir.Value
    extended: ir.Value  # the past and the step's own rows, from a Concat or a fused attention
    present: ir.Value  # the graph's output
    axis: int  # of positions

    @property
    def extender(self) -> ir.Node:
        return producer_of(self.extended)


@dataclass
class Interface:
    ids: ir.Value
    masks: list[ir.Value]
    positions: list[ir.Value]
    caches: dict[ir.Value, Cache]  # by `extended`
    logits: ir.Value
    # For a merged decoder: the input that chooses a branch, and its value for the branch with a past.
    switch: tuple[ir.Value, bool] | None

    @property
    def takes_one_token(self) -> bool:
        """Whether every step after the first must have a single token."""
        return self.switch is not None or dims(self.ids)[1] == 1

    def feed(self, tokens: Array, start: int) -> dict[ir.Value, Array]:
        """Return all inputs but the past, for these tokens of one sequence from position `start`."""
        end = start + len(tokens)
        arrays = {self.ids: tokens} | dict.fromkeys(self.masks, np.ones(end))
        arrays |= dict.fromkeys(self.positions, np.arange(start, end))
        if self.switch:
            arrays[self.switch[0]] = np.array([self.switch[1] == (start > 0)])
        return {value: _as_input(value, array) for value, array in arrays.items()}


def _as_input(value: ir.Value, array: Array) -> Array:
    """Give an array the input's type and rank, as a batch of one."""
    rank = len(dims(value))
    return array.astype(dtype_of(value).numpy()).reshape([1] * (rank - 1) + [-1] if rank else [])


def dims(value: ir.Value) -> list[int | None]:
    """Return an input's declared sizes, with None for a dynamic one."""
    if value.shape is None:
        raise KvplugError(f"its input '{value.name}' declares no shape.")
    return [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape]


def dtype_of(value: ir.Value) -> ir.DataType:
    if not isinstance(value.type, ir.TensorType):
        raise KvplugError(f"its input '{value.name}' is not a tensor.")
    return value.type.dtype


def read_interface(graph: ir.Graph, switch: tuple[ir.Value, bool] | None) -> Interface:
    caches = [cache for value in graph.inputs if (cache := _as_cache(value))]
    if not caches:
        if (node := next((node for node in graph.all_nodes() if kind(node) in ATTENTION), None)) is None:
            raise KvplugError("it has no attention.")
        raise Refusal(
            node,
            "attends without a KV cache that grows by Concat(past, new). An encoder cannot be rewritten. A decoder "
            "must be exported with its past keys and values as inputs.",
        )

    # Structure cannot tell the integer inputs apart, so they are identified by name, as by any caller of the model.
    known = {cache.past for cache in caches} | {switch[0] if switch else None}
    others = [value for value in graph.inputs if value not in known]
    masks = [value for value in others if "mask" in str(value.name) and len(dims(value)) == 2]
    integers = [value for value in others if value not in masks and dtype_of(value).is_integer()]
    positions = [value for value in integers if "pos" in str(value.name) and len(dims(value)) in (1, 2)]
    candidates = [value for value in integers if value not in positions and len(dims(value)) == 2]
    if not candidates:
        raise KvplugError("it has no input of token ids, [batch, tokens].")
    ids = next((value for value in candidates if "input_ids" in str(value.name)), candidates[0])
    for value in others:
        if value not in (ids, *masks, *positions):
            raise _unknown_input(graph, value)
    if any(dim not in (None, 1) for dim in dims(ids)):
        raise KvplugError(f"its input '{ids.name}' has the fixed shape {ids.shape}. Export it with dynamic axes.")

    presents = {cache.present for cache in caches}
    outputs = [value for value in graph.outputs if value not in presents]
    outputs = [value for value in outputs if value.name == "logits"] or outputs
    if len(outputs) != 1:
        raise KvplugError(f"it has {len(outputs)} outputs beside its caches, and none is called logits.")
    return Interface(ids, masks, positions, {cache.extended: cache for cache in caches}, outputs[0], switch)


def _as_cache(past: ir.Value) -> Cache | None:
    """Return the cache that an input is the past of, if it is one."""
    value = past
    while len(nodes := readers(value)) == 1 and kind(nodes[0]) == "Cast":
        value = nodes[0].outputs[0]
    if len(nodes) != 1 or len(dims(past)) < 3:
        return None
    node = nodes[0]
    index = node.inputs.index(value)
    if kind(node) == "Concat" and (index, len(node.inputs)) == (0, 2):
        output = 0
    elif kind(node) in PAST_INPUT and index - PAST_INPUT[kind(node)] in (0, 1):
        output = 1 + index - PAST_INPUT[kind(node)]
    else:
        return None
    if not dtype_of(past).is_floating_point() or dtype_of(past).bitwidth < 16:
        raise Refusal(node, f"has a quantised cache ('{past.name}'). Rewrite the model with a float cache.")
    axis = attribute(node, "axis", 0) % len(dims(past)) if kind(node) == "Concat" else 2
    copies = list(node.outputs[output : output + 1])
    for copy in copies:
        if copy.is_graph_output():
            return Cache(past, copies[0], copy, axis)
        copies += [item.outputs[0] for item in readers(copy) if kind(item) in ("Cast", "Identity", "Slice")]
    raise Refusal(node, f"extends '{past.name}', but the result is not an output of the graph.")


def _unknown_input(graph: ir.Graph, value: ir.Value) -> KvplugError:
    """Explain why an input is not supported, going by how it reaches attention."""
    # The values that depend on it, and whether each does so through a matmul.
    could_be_data = not dtype_of(value).is_integer() or len(dims(value)) > 2
    projected = {value: False} if could_be_data else {}
    for node in graph:
        found = [projected[item] for item in node.inputs if item in projected]
        if not found or kind(node) == "Shape":
            continue
        if kind(node) in ATTENTION:
            if any(found) or any(item in projected for item in node.inputs[1:3]):
                reason = f"is cross-attention: it reads the input '{value.name}', which is not a cache that grows."
                return Refusal(node, reason)
            return Refusal(node, f"takes an arbitrary mask or bias from the input '{value.name}'.")
        projected |= dict.fromkeys(node.outputs, any(found) or kind(node) in MATMULS)
    return KvplugError(
        f"kvplug has nothing to give its input '{value.name}'. It knows input_ids, attention_mask, position_ids and "
        "past keys and values."
    )
