"""Converting the source graph, in place, to one with the inputs and outputs of an exported model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir
from onnx_ir.passes import common

from kvplug.errors import KvplugError
from kvplug.graph.metadata import EXPERTS_KEY, PICK
from kvplug.graph.toolkit import GQA, MHA, QUANTISED_GATHER, Builder, Refusal, kind, operand
from kvplug.model.spec import ModelSpec
from kvplug_export.rewriting import paged
from kvplug_export.rewriting.analysis import Interface, StepFailure, Steps, read_interface, table_limit
from kvplug_export.rewriting.attention import (
    decomposed,
    group_query_attention,
    multi_head_attention,
    standard_attention,
)
from kvplug_export.rewriting.attention.layer import Layer, LayerReport
from kvplug_export.rewriting.attention.masks import check_diagonals
from kvplug_export.rewriting.expansions import (
    branches,
    contrib_ops,
    copies,
    looped_experts,
    old_opsets,
    stacked_experts,
)
from kvplug_export.rewriting.expansions.dynamic_quantisation import quantise_by_token
from kvplug_export.rewriting.lm_head import find_lm_head
from kvplug_export.rewriting.original import Original
from kvplug_export.rewriting.packing import Packing

# For each op in which an attention can end, the function that reads it.
READERS: dict[str, Callable[[ir.Node, Steps], Layer | None]] = {
    "MatMul": decomposed.read,
    "Attention": standard_attention.read,
    GQA: group_query_attention.read,
    MHA: multi_head_attention.read,
}
EXPANSIONS = contrib_ops.EXPANSIONS | {"CastLike": copies.cast_like}


@dataclass(frozen=True)
class Conversion:
    layers: list[LayerReport]
    spec: ModelSpec
    original: Original


def convert(model: ir.Model, max_context: int, optional_inputs: Sequence[str] = ()) -> Conversion:
    """Convert the model in place. Its context is shorter than `max_context` if the graph's own tables are."""
    graph = model.graph
    op = Builder(graph)
    _flatten(model)
    opset = old_opsets.upgrade(op)
    switch = branches.unmerge(op)
    copies.drop_copies(op)
    interface = read_interface(graph, switch)
    place = graph.outputs.index(interface.logits)

    def read(chunked: bool) -> tuple[Steps, list[ir.Node], list[Layer]]:
        steps = Steps(interface, opset, max_context, chunked)
        _expand(op, steps, list(graph))
        copies.drop_copies(op)
        interface.logits = graph.outputs[place]
        nodes = _live_nodes(graph, interface)
        steps.end_at(min(max_context, table_limit(nodes, steps) or max_context))
        return steps, nodes, _read_layers(nodes, steps)

    try:
        steps, nodes, layers = read(chunked=True)
    except StepFailure:
        # Some graphs have a mask for a whole prompt, or for one token, and for nothing between.
        steps, nodes, layers = read(chunked=False)
    check_diagonals(nodes, steps)
    old_opsets.check_softmaxes(nodes, steps)
    lm_head = find_lm_head(nodes, interface.logits, steps)
    spec = ModelSpec(paged.states_of(layers, steps), optional_inputs, _vocab_size(nodes, steps), steps.far.total)
    original = Original.of(layers, steps, nodes)
    widths = {node: steps.first.shape(operand(node, 0))[-1] for node in nodes if kind(node) == "DynamicQuantizeLinear"}

    step = paged.step_inputs(spec)
    rebuilt = {layer.output: layer.inputs for layer in layers}
    if lm_head.last_token is not None:
        rebuilt[lm_head.last_token.outputs[0]] = [lm_head.hidden]
    kept = Packing(op, steps, step["input_ids"], step["position_ids"]).pack(nodes, rebuilt)
    lm_head.select_rows(op, step["logit_rows"])
    paged.connect(op, step, layers, spec, steps)
    for node in kept:
        if node in widths:
            quantise_by_token(op, node, widths[node])
        elif node.metadata_props.get(EXPERTS_KEY) == PICK:
            stacked_experts.pick_by_row(op, node, steps.first.shape(node.outputs[0])[-1])
    paged.tidy(model)
    return Conversion([layer.report for layer in layers], spec, original)


def _flatten(model: ir.Model) -> None:
    """Inline the functions, and make every weight a constant of the main graph."""
    try:
        for step in (
            common.TopologicalSortPass,
            common.InlinePass,
            common.RemoveInitializersFromInputsPass,
            common.LiftSubgraphInitializersToMainGraphPass,
        ):
            step()(model)
    except (ValueError, RuntimeError) as error:
        raise KvplugError(f"it is damaged: {error}") from error


def _expand(op: Builder, steps: Steps, nodes: Sequence[ir.Node]) -> None:
    """Replace branches, loops over experts and ONNX Runtime's fused ops with standard ops, where there are any."""
    for node in nodes:
        if node.graph is None:  # it was removed with its loop
            continue
        if kind(node) == "NonZero":
            _expand(op, steps, looped_experts.stack(op, node, steps))
        elif kind(node) == "If":
            _expand(op, steps, branches.settle(op, node, steps))
        elif kind(node) in EXPANSIONS:
            op.substitute(node, partial(EXPANSIONS[kind(node)], op, node, steps.first))


def _live_nodes(graph: ir.Graph, interface: Interface) -> list[ir.Node]:
    """Return the nodes that the logits depend on, in order."""
    needed: set[ir.Value | None] = {interface.logits}
    nodes = []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def _read_layers(nodes: Sequence[ir.Node], steps: Steps) -> list[Layer]:
    layers = []
    unread = dict(steps.interface.caches)
    for node in nodes:
        if kind(node) in READERS and (layer := READERS[kind(node)](node, steps)):
            for cache in (layer.keys, layer.values):
                if unread.pop(cache.extended, None) is None:
                    raise Refusal(node, f"shares the cache '{cache.past.name}' with another attention.")
                kept = steps.far.shape(cache.present)[cache.axis]
                if kept < (layer.report.window - 1 if layer.report.window else steps.far.total):
                    raise Refusal(node, f"keeps only {kept} positions of '{cache.past.name}', but its mask shows more.")
            layers.append(layer)
    if unread:
        cache = next(iter(unread.values()))
        raise Refusal(
            cache.extender, f"extends '{cache.past.name}', but what reads it is not softmax(q·k)·v in floats."
        )
    return layers


def _vocab_size(nodes: Sequence[ir.Node], steps: Steps) -> int:
    """Return the number of logits, having checked that each is a token that can be fed back."""
    logits = steps.interface.logits
    size = steps.first.shape(logits)[-1]
    lookups = (node for node in nodes if kind(node) in ("Gather", QUANTISED_GATHER))
    tables = [
        steps.first.shape(operand(node, 0))[0] for node in lookups if steps.token_inputs(node) == [operand(node, 1)]
    ]
    if not tables or size > tables[0] or (size < tables[0] and logits.name != "logits"):
        raise KvplugError(f"its output '{logits.name}' does not hold a logit for each token of its embedding.")
    return size
