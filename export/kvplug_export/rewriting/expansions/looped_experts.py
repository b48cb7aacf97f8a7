"""Replacing a traced loop over experts with the stacked form of an export.

In such a loop, `NonZero` finds each expert's tokens, and `ScatterElements` puts its results back.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import (
    MATMULS,
    RESHAPES,
    Builder,
    Refusal,
    attribute,
    constant_of,
    kind,
    operand,
    present,
    readers,
)
from kvplug_export.rewriting.analysis import Origin, Steps, Trace
from kvplug_export.rewriting.expansions import stacked_experts

# The ops between the router's OneHot and an expert's NonZero.
SELECTING = {*RESHAPES, "Transpose", "Gather", "Cast", "Greater", "ReduceSum"}
# The ops around an expert's own. None of them can limit its tokens to a number that only a long step would reach.
ROUTING = {
    *RESHAPES,
    "Transpose",
    "Gather",
    "Cast",
    "Split",
    "Shape",
    "Concat",
    "Expand",
    "Add",
    "Mul",
    "ScatterElements",
}
OTHER_SUM = "routes tokens to experts, but the result is not the sum of each token's experts, weighted by its shares."


class Expert(NamedTuple):
    body: list[ir.Node]
    hidden: ir.Value  # which it takes its rows from
    shares: ir.Value  # the routing weights
    scatter: ir.Node


def stack(op: Builder, node: ir.Node, steps: Steps) -> list[ir.Node]:
    """Replace the whole loop, if this NonZero is the first of one, and return the nodes that took its place."""
    hot = _walk_back(operand(node, 0), lambda item: kind(item) in SELECTING).producer()
    if hot is None or kind(hot) != "OneHot" or kind((chosen := operand(hot, 0)).producer()) != "TopK":
        return []
    finders = _finders(hot, steps.first.array(operand(hot, 1)).item())
    experts = [_expert(finder) for finder in finders]
    _, hidden, shares, last = experts[-1]
    if attribute(last, "reduction", "none") == "none":
        last = next(iter(readers(last.outputs[0])), last)
    loop = [*finders, *_after(finders, lambda item: item is last)]
    size, top_k = (steps.first.shape(value)[-1] for value in (hidden, chosen))

    def weighted_sum() -> list[ir.Value]:
        results = stacked_experts.stack(op, [expert.body for expert in experts], op("Reshape", hidden, [-1, size]))
        _check_sum(loop, experts, chosen, last, steps.trace(len(experts) // top_k + 2, 0))
        picked = stacked_experts.pick(op, results, op("Reshape", chosen, [-1, top_k]))
        return [op("ReduceSum", op("Mul", picked, op("Reshape", shares, [-1, top_k, 1])), [1], keepdims=0)]

    added = op.substitute(last, weighted_sum)
    op.graph.remove([item for item in loop if item is not last], safe=True)
    return added


def _walk_back(value: ir.Value, passes: Callable[[ir.Node], bool]) -> ir.Value:
    """Follow first inputs back from `value` through the nodes that pass, and return where that ends."""
    while (node := value.producer()) is not None and passes(node):
        value = operand(node, 0)
    return value


def _after(starts: Sequence[ir.Node], is_last: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """Return the nodes downstream of `starts`, the nearest first, up to and including those that are last."""
    nodes = list(starts)
    seen = set(starts)
    for node in nodes:  # which grows meanwhile
        if not is_last(node):
            new = [item for item in node.successors() if item not in seen]
            nodes += new
            seen.update(new)
    return nodes[len(starts) :]


def _finders(hot: ir.Node, count: int) -> list[ir.Node]:
    """Return each expert's NonZero."""
    found = {}
    for node in _after([hot], lambda item: kind(item) not in {"OneHot", *SELECTING}):
        if kind(node) == "NonZero":
            lookup = _walk_back(operand(node, 0), lambda item: kind(item) in {*RESHAPES, "Cast"}).producer()
            if lookup and kind(lookup) == "Gather" and (index := constant_of(operand(lookup, 1))) is not None:
                found[index.numpy().item()] = node
    if sorted(found) != list(range(count)):
        raise Refusal(
            hot,
            f"chooses among {count} experts, but the graph has a fixed place for {len(found)}. A tracer keeps only the "
            "experts that its example reaches. Export the model with a loop over them all.",
        )
    return [found[index] for index in range(count)]


def _expert(finder: ir.Node) -> Expert:
    """Read the expert whose tokens this NonZero finds."""
    nodes = _after([finder], lambda item: kind(item) == "ScatterElements")
    first = next((node for node in nodes if kind(node) not in ROUTING), finder)
    # The expert's body is all that is computed from its rows and constants alone.
    body: list[ir.Node] = []
    values = [operand(first, 0)]
    for value in values:  # which grows meanwhile
        for node in readers(value):
            is_own = all(item in values or constant_of(item) is not None for item in present(node.inputs))
            if is_own and node not in body:
                body.append(node)
                values += node.outputs
    weighing = readers(values[-1])
    scatters = [node for node in nodes if kind(node) == "ScatterElements"]
    is_plain = first in body and all(kind(node) in ROUTING for node in nodes if node not in body)
    if not is_plain or len(scatters) != 1 or [kind(node) for node in weighing] != ["Mul"]:
        raise Refusal(finder, OTHER_SUM)

    def source(value: ir.Value) -> ir.Value:
        return _walk_back(value, lambda node: kind(node) in RESHAPES or (kind(node) == "Gather" and node in nodes))

    share = operand(weighing[0], 1 if operand(weighing[0], 0) is values[-1] else 0)
    return Expert(body, source(values[0]), source(share), scatters[0])


def _check_sum(
    loop: Sequence[ir.Node], experts: Sequence[Expert], chosen: ir.Value, last: ir.Node, trace: Trace
) -> None:
    """Check that the loop computes each token's weighted sum of its experts.

    Small integers are passed through it, with each expert replaced by a pattern of sign flips of its own.
    """
    _, hidden, shares, _ = experts[-1]
    generator = np.random.default_rng(0)
    inside = set(loop)
    known: dict[ir.Value, Array] = {
        value: generator.integers(1, 5, trace.shape(value)).astype(trace.spec(value).dtype.numpy())
        for value in (hidden, shares)
    }
    known[chosen] = np.resize(generator.permutation(len(experts)), trace.shape(chosen))
    signs = generator.choice([-1, 1], (len(experts), trace.shape(hidden)[-1])).astype(known[hidden].dtype)
    results = {expert.body[-1]: (operand(expert.body[0], 0), own) for expert, own in zip(experts, signs, strict=True)}

    def array(value: ir.Value) -> Array:
        if value not in known:
            node = value.producer()
            if node not in inside and trace.spec(value).origin < Origin.TOKENS:
                return trace.array(value)
            if node in results:
                known[value] = array(results[node][0]) * results[node][1]
            elif node is None or kind(node) in MATMULS:
                raise Refusal(loop[0], OTHER_SUM)
            else:
                given = {item: array(item) for item in present(node.inputs)}
                known.update(zip(node.outputs, trace.run(node, given), strict=False))
        return known[value]

    for expert in experts:  # in order, to keep the recursion shallow
        array(expert.scatter.outputs[0])
    rows, owners, weights = (known[value].reshape(trace.tokens, -1) for value in (hidden, chosen, shares))
    if weights.shape != owners.shape or not np.array_equal(
        array(last.outputs[0]), rows * (signs[owners] * weights[..., None]).sum(axis=1)
    ):
        raise Refusal(loop[0], OTHER_SUM)
