"""Identifying the source graph's inputs and outputs: token ids, masks, positions, caches, states and logits."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.graph.toolkit import MATMULS, PAST_INPUT, Refusal, attribute, kind, producer_of, readers
from kvplug_export.rewriting.analysis.declarations import dims, dtype_of
from kvplug_export.rewriting.analysis.states import State, find_states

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
    states: list[State] = field(default_factory=list)
    past_lengths: list[ir.Value] = field(default_factory=list)  # numbers that count the tokens before the step
    logit_counts: list[ir.Value] = field(default_factory=list)  # numbers of last tokens whose logits are wanted
    # The graph takes one token of each sequence, so a step's packed tokens go through it as a batch of sequences.
    by_batch: bool = False

    @property
    def takes_one_token(self) -> bool:
        """Whether every step after the first must have a single token."""
        return self.switch is not None or dims(self.ids)[1] == 1

    def feed(self, tokens: Array, start: int) -> dict[ir.Value, Array]:
        """Return all inputs but the caches and states, for these tokens from position `start`.

        They are one sequence's. With `by_batch` each is a sequence, padded on the left to the length of the last.
        """
        end = start + len(tokens)
        batch, length = (len(tokens), 1) if self.by_batch else (1, len(tokens))
        positions = np.arange(start, end).reshape(batch, length)
        arrays = {self.ids: tokens.reshape(batch, length)} | dict.fromkeys(self.masks, np.ones((batch, end)))
        for value in self.positions:
            # A multimodal model has several streams of positions, which are the same for text.
            streams = np.stack([positions] * (dims(value)[0] or 3))
            arrays[value] = [positions[-1], positions, streams][len(dims(value)) - 1]
        numbers = dict.fromkeys(self.past_lengths, end - length) | dict.fromkeys(self.logit_counts, length)
        if self.switch:
            numbers[self.switch[0]] = self.switch[1] == (start > 0)
        arrays |= {value: np.full([1] * len(dims(value)), number) for value, number in numbers.items()}
        return {value: array.astype(dtype_of(value).numpy()) for value, array in arrays.items()}


def read_interface(graph: ir.Graph, switch: tuple[ir.Value, bool] | None, by_batch: bool) -> Interface:
    states = find_states(graph)
    recurrent = {state.past for state in states}
    caches = [cache for value in graph.inputs if value not in recurrent and (cache := _as_cache(value))]
    if not caches and not states:
        _refuse_unknown_states(graph.inputs)
        if (node := next((node for node in graph.all_nodes() if kind(node) in ATTENTION), None)) is None:
            raise KvplugError("it has no attention.")
        raise Refusal(
            node,
            "attends without a KV cache that grows by Concat(past, new). An encoder cannot be rewritten. A decoder "
            "must be exported with its past keys and values as inputs.",
        )

    # Structure cannot tell the integer inputs apart, so they are identified by name, as by any caller of the model.
    known = {cache.past for cache in caches} | recurrent | {switch[0] if switch else None}
    others = [value for value in graph.inputs if value not in known]
    masks = [value for value in others if "mask" in str(value.name) and len(dims(value)) == 2]
    integers = [value for value in others if value not in masks and dtype_of(value).is_integer()]
    positions = [value for value in integers if "pos" in str(value.name) and len(dims(value)) in (1, 2, 3)]
    numbers = [value for value in integers if value not in positions and dims(value) in ([], [1])]
    logit_counts = [value for value in numbers if "logits_to_keep" in str(value.name)]
    # A number that is only handed on to an output may as well be the past's length.
    past_lengths = [value for value in numbers if "cumulative_length" in str(value.name) or _is_handed_on(value)]
    _refuse_unknown_states(others)
    candidates = [value for value in integers if value not in positions and len(dims(value)) == 2]
    if not candidates:
        raise KvplugError("it has no input of token ids, [batch, tokens].")
    ids = next((value for value in candidates if "input_ids" in str(value.name)), candidates[0])
    for value in others:
        if value not in (ids, *masks, *positions, *logit_counts, *past_lengths):
            raise _unknown_input(graph, value)
    if any(dim not in (None, 1) for dim in dims(ids)):
        raise KvplugError(f"its input '{ids.name}' has the fixed shape {ids.shape}. Export it with dynamic axes.")

    presents = {cache.present for cache in caches} | {state.present for state in states}
    outputs = [value for value in graph.outputs if value not in presents]
    outputs = [value for value in outputs if value.name == "logits"] or outputs
    if len(outputs) != 1:
        raise KvplugError(f"it has {len(outputs)} outputs beside its caches, and none is called logits.")
    extended = {cache.extended: cache for cache in caches}
    return Interface(ids, masks, positions, extended, outputs[0], switch, states, past_lengths, logit_counts, by_batch)


def _is_handed_on(value: ir.Value) -> bool:
    return all(kind(node) == "Identity" and not node.outputs[0].uses() for node in value.consumers())


def _refuse_unknown_states(inputs: Iterable[ir.Value]) -> None:
    for value in inputs:
        if any(word in str(value.name) for word in ("recurrent", "conv_state", "ssm_state")):
            raise KvplugError(
                f"its input '{value.name}' is a recurrent state that is advanced in a form that kvplug does not read. "
                "From transformers' exporter, take the graph that decodes one token, without multi_token_decode."
            )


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
        f"kvplug has nothing to give its input '{value.name}'. It knows input_ids, attention_mask, position_ids, "
        "num_logits_to_keep, past keys and values, and recurrent states."
    )
