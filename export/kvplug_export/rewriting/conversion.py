"""Converting the source graph to one with the inputs and outputs of an exported model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir
from onnx_ir.passes import common

from kvplug.errors import KvplugError
from kvplug.graph.metadata import EXPERTS_KEY, PICK
from kvplug.graph.toolkit import GQA, MHA, MICROSOFT, QUANTISED_GATHER, ROTARY, Builder, Refusal, kind, operand
from kvplug.graph.toolkit.op_tables import CONVS_WITH_STATE, GATED_DELTA_NET, LINEAR_ATTENTIONS, VARLEN_CONV
from kvplug.model.spec import ModelSpec, PoolSpec, StateSpec
from kvplug_export.rewriting import paged
from kvplug_export.rewriting.analysis import Interface, State, StepFailure, Steps, dims, read_interface, table_limit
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
    rotary,
    sorted_experts,
    stacked_experts,
)
from kvplug_export.rewriting.expansions.dynamic_quantisation import quantise_by_token
from kvplug_export.rewriting.expansions.no_ops import drop_no_ops
from kvplug_export.rewriting.lm_head import find_lm_head
from kvplug_export.rewriting.original import Original
from kvplug_export.rewriting.packing import Packing
from kvplug_export.rewriting.recurrent import convolution, linear_attention, one_token
from kvplug_export.rewriting.recurrent.layer import Recurrence, RecurrenceReport

# For each op in which an attention can end, the function that reads it.
READERS: dict[str, Callable[[ir.Node, Steps], Layer | None]] = {
    "MatMul": decomposed.read,
    "Attention": standard_attention.read,
    GQA: group_query_attention.read,
    MHA: multi_head_attention.read,
}
# For each op that can be the first to read a recurrent state, the function that reads its layer.
STATE_READERS: dict[str, Callable[[State, Steps], Recurrence]] = {
    **dict.fromkeys((*CONVS_WITH_STATE, VARLEN_CONV), convolution.read_fused),
    **dict.fromkeys(LINEAR_ATTENTIONS, linear_attention.read_linear_attention),
    GATED_DELTA_NET: linear_attention.read_gated_delta_net,
    "Concat": convolution.read_decomposed,
    "Mul": one_token.read,
}
EXPANSIONS = contrib_ops.EXPANSIONS | {"CastLike": copies.cast_like}


@dataclass(frozen=True)
class Conversion:
    model: ir.Model
    layers: list[LayerReport]
    recurrent_layers: list[RecurrenceReport]
    spec: ModelSpec
    original: Original


def convert(load: Callable[[], ir.Model], max_context: int, optional_inputs: Sequence[str] = ()) -> Conversion:
    """Convert the model that `load` returns. Its context is shorter than `max_context` if the graph's own tables are.

    A graph that declares one token for each sequence often takes more all the same. If it does not, it is loaded again,
    and a step's tokens become its batch.
    """
    model = load()
    has_one_token = any(value.shape is not None and dims(value) == [None, 1] for value in model.graph.inputs)
    try:
        return _convert(model, max_context, optional_inputs, by_batch=False)
    except Refusal:
        if not has_one_token:
            raise
    del model
    return _convert(load(), max_context, optional_inputs, by_batch=True)


def _convert(model: ir.Model, max_context: int, optional_inputs: Sequence[str], by_batch: bool) -> Conversion:
    graph = model.graph
    op = Builder(graph)
    _flatten(model)
    opset = old_opsets.upgrade(op)
    switch = branches.unmerge(op)
    copies.drop_copies(op)
    interface = read_interface(graph, switch, by_batch)
    if interface.states and "tree_mask" in optional_inputs:
        raise KvplugError(
            "--speculative is for trees of drafts, which its recurrent layers cannot verify. "
            "Leave it out: the rewritten model verifies a chain of drafts without it."
        )
    place = graph.outputs.index(interface.logits)

    def read(chunked: bool) -> tuple[Steps, list[ir.Node], list[Layer | Recurrence]]:
        steps = Steps(interface, opset, max_context, chunked)
        _expand(op, steps, list(graph))
        copies.drop_copies(op)
        interface.logits = graph.outputs[place]
        nodes = _live_nodes(graph, interface)
        steps.end_at(min(max_context, table_limit(nodes, steps) or max_context))
        drop_no_ops(op, nodes, steps)
        interface.logits = graph.outputs[place]
        nodes = _live_nodes(graph, interface)
        return steps, nodes, _read_layers(nodes, steps)

    try:
        steps, nodes, layers = read(chunked=True)
    except StepFailure:
        if by_batch:
            raise
        # Some graphs have a mask for a whole prompt, or for one token, and for nothing between.
        steps, nodes, layers = read(chunked=False)
    check_diagonals(nodes, steps)
    old_opsets.check_softmaxes(nodes, steps)
    lm_head = find_lm_head(nodes, interface.logits, steps)
    states = dict.fromkeys(state for own in paged.states_of(layers, steps) for state in own)
    caches = [state for state in states if isinstance(state, StateSpec)]
    pools = [state for state in states if isinstance(state, PoolSpec)]
    spec = ModelSpec(caches, optional_inputs, _vocab_size(nodes, steps), steps.far.total, pools)
    attentions = [layer for layer in layers if isinstance(layer, Layer)]
    original = Original.of(attentions, steps.one_sequence, nodes)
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
    recurrences = [layer.report for layer in layers if isinstance(layer, Recurrence)]
    return Conversion(model, [layer.report for layer in attentions], recurrences, spec, original)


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
    """Replace branches, routed experts and ONNX Runtime's fused ops with standard ops, where there are any."""
    for node in nodes:
        if node.graph is None:  # it was removed with its loop
            continue
        if kind(node) == "NonZero":
            _expand(op, steps, looped_experts.stack(op, node, steps))
        elif kind(node) == "TopK":
            _expand(op, steps, sorted_experts.stack(op, node, steps))
        elif kind(node) == "If":
            _expand(op, steps, branches.settle(op, node, steps))
        elif kind(node) in (ROTARY, MICROSOFT + "MRotaryEmbedding"):
            op.substitute(node, partial(rotary.expand, op, node, steps))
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


def _read_layers(nodes: Sequence[ir.Node], steps: Steps) -> list[Layer | Recurrence]:
    """Return the attentions and the recurrent layers, in the graph's order."""
    places = {value: place for place, node in enumerate(nodes) for value in node.outputs}
    live = [state for state in steps.interface.states if state.updater.outputs[0] in places]
    layers: list[Layer | Recurrence] = [STATE_READERS[kind(state.updater)](state, steps) for state in live]
    layers += _read_attentions(nodes, steps.one_sequence)
    if not layers:
        raise KvplugError("its logits depend on none of its states.")
    return sorted(layers, key=lambda layer: places[layer.output])


def _read_attentions(nodes: Sequence[ir.Node], steps: Steps) -> list[Layer]:
    layers = []
    # The keys and values that each cache was first read among. Layers may share both, but not only one.
    pairs: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
    for node in nodes:
        if kind(node) in READERS and (layer := READERS[kind(node)](node, steps)):
            pair = layer.keys.extended, layer.values.extended
            for cache in (layer.keys, layer.values):
                if pairs.setdefault(cache.extended, pair) != pair or layer.keys is layer.values:
                    raise Refusal(node, f"shares the cache '{cache.past.name}', but not as one of a pair of caches.")
                kept = steps.far.shape(cache.present)[cache.axis]
                if kept < (layer.report.window - 1 if layer.report.window else steps.far.total):
                    raise Refusal(node, f"keeps only {kept} positions of '{cache.past.name}', but its mask shows more.")
            layers.append(layer)
    for cache in steps.interface.caches.values():
        if cache.extended not in pairs:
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
