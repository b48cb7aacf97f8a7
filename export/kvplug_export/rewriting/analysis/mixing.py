"""Checking that nothing but attention mixes tokens. In a packed step, a token's neighbours are other sequences'."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from kvplug.graph.toolkit import (
    ELEMENTWISE,
    FUSED_EXPERTS,
    MATMULS,
    NORMS,
    QUANTISED_GATHER,
    REDUCTIONS,
    RESHAPES,
    Refusal,
    attribute,
    kind,
    operand,
    optional,
    present,
)
from kvplug_export.rewriting.analysis.steps import Steps

# These mix tokens only if their result has no axis of tokens, or has two.
SHOWN_BY_SHAPE = {
    *(*ELEMENTWISE, *MATMULS, *REDUCTIONS, *RESHAPES, *FUSED_EXPERTS, QUANTISED_GATHER),
    *("Transpose", "Expand", "Tile", "ConstantOfShape", "OneHot", "ArgMax", "ArgMin", "RotaryEmbedding"),
}
# These work along the `axis` of their first input, which has this default.
DEFAULT_AXES = {
    **dict.fromkeys(("Concat", "Split", "Gather", "GatherElements", "ScatterElements"), 0),
    **dict.fromkeys(("Softmax", "LogSoftmax", "TopK", "LpNormalization"), -1),
}

MIXES = (
    "mixes the tokens of a step outside attention, so one sequence's logits would depend on its neighbours. "
    "If that is LongRoPE, --max-context can keep the model below the length at which it changes."
)


def token_axis(node: ir.Node, value: ir.Value, steps: Steps) -> int | None:
    """Return the one axis of `value` that grows with the step. Refuse `node` if the shape varies in any other way."""
    sizes = list(zip(*(trace.shape(value) for trace in steps.all), strict=False))
    axes = [axis for axis, found in enumerate(sizes) if len(set(found)) > 1]
    if not axes:
        return None
    per_token = {size / trace.tokens for size, trace in zip(sizes[axes[0]], steps.all, strict=True)}
    if len(axes) > 1 or len(per_token) > 1:
        raise Refusal(node, MIXES)
    return axes[0]


def check_keeps_tokens_apart(node: ir.Node, inputs: Sequence[ir.Value], steps: Steps) -> None:
    """Refuse a node that mixes tokens. `inputs` are its data inputs, and not those that give shapes."""
    outputs = [value for value in node.outputs if value.uses() or value.is_graph_output()]
    axes = {value: token_axis(node, value, steps) for value in (*inputs, *outputs)}
    if all(axis is None for axis in axes.values()):
        return
    # DynamicQuantizeLinear's scale and zero point get an axis of tokens later.
    results = outputs[:1] if kind(node) == "DynamicQuantizeLinear" else outputs
    if axes.get(operand(node, 0)) in _mixed_axes(node, steps) or any(axes[value] is None for value in results):
        raise Refusal(node, MIXES)
    _token_cycles(node, inputs, steps)
    if kind(node) == "Einsum" and len(_token_letters(node, steps)) > 1:
        raise Refusal(node, MIXES)


def _token_cycles(node: ir.Node, inputs: Sequence[ir.Value], steps: Steps) -> set[int]:
    """Return how many times the output's axis of tokens runs through them all, and refuse inputs that disagree.

    That is more than once after a Tile, or after merging with an earlier axis. The set has one element, or none if the
    node only broadcasts a constant along that axis.
    """
    trace = steps.first
    found = set[int]()
    for value in inputs:
        if (axis := token_axis(node, value, steps)) is None:
            continue
        if (producer := value.producer()) is None or trace.shape(value)[axis] == trace.tokens:
            found.add(1)
        else:
            found |= _token_cycles(producer, present(producer.inputs), steps)
    if len(found) > 1:
        raise Refusal(node, MIXES)
    output = node.outputs[0]
    if found and kind(node) == "Tile":
        return {found.pop() * int(trace.array(operand(node, 1))[token_axis(node, output, steps)])}
    if found and kind(node) in RESHAPES:
        before, after = (
            math.prod(trace.shape(value)[: token_axis(node, value, steps)]) for value in (operand(node, 0), output)
        )
        cycles, rest = divmod(found.pop() * before, after)
        if rest or trace.shape(output)[token_axis(node, output, steps) or 0] % (cycles * trace.tokens):
            raise Refusal(node, MIXES)
        return {cycles}
    return found


def _token_letters(einsum: ir.Node, steps: Steps) -> set[str]:
    """Return the letters that an Einsum's equation gives to its inputs' axes of tokens."""
    terms = attribute(einsum, "equation").replace(" ", "").partition("->")[0].split(",")
    return {
        term.replace("...", "." * (len(steps.first.shape(value)) - len(term) + 3))[axis]
        for term, value in zip(terms, present(einsum.inputs), strict=True)
        if (axis := token_axis(einsum, value, steps)) is not None
    }


def _mixed_axes(node: ir.Node, steps: Steps) -> Sequence[int]:
    """Return the axes of the node's first input along which it moves or combines elements."""
    trace = steps.first
    data = operand(node, 0)
    rank = len(trace.shape(data))
    if kind(node) in SHOWN_BY_SHAPE:
        return ()
    if kind(node) in DEFAULT_AXES:
        return [attribute(node, "axis", DEFAULT_AXES[kind(node)]) % rank]
    if kind(node) in NORMS or kind(node) == "DynamicQuantizeLinear":
        return range(attribute(node, "axis", -1) % rank, rank)
    if kind(node) == "GatherND":
        start = attribute(node, "batch_dims", 0)
        return range(start, start + trace.shape(operand(node, 1))[-1])
    if kind(node) == "ScatterND":
        return range(trace.shape(operand(node, 1))[-1])
    if kind(node) == "CumSum":
        return [trace.array(operand(node, 1)).item() % rank]
    if kind(node) == "Slice":
        # An axis that grows with the step must be taken whole, and in order.
        axis = token_axis(node, node.outputs[0], steps)
        if axis is not None and any(item.shape(data)[axis] != item.shape(node.outputs[0])[axis] for item in steps.all):
            raise Refusal(node, "picks rows by their place in the step, which for packed tokens is not their position.")
        if (strides := optional(node, 4)) is None:
            return ()
        named = range(rank) if (given := optional(node, 3)) is None else trace.array(given)
        return [axis % rank for axis, stride in zip(named, trace.array(strides), strict=False) if stride != 1]
    raise Refusal(node, "is not known to keep the tokens of a step apart, and only attention may mix them.")
