"""The longest context that the graph's own tables allow."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from kvplug.graph.toolkit import GQA, attribute, kind, operand, optional
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.analysis.trace import Origin


def table_limit(nodes: Sequence[ir.Node], steps: Steps) -> int | None:
    """Return the positions in the shortest table, if any: learnt position embeddings, rotary tables or stored masks."""
    return min((limit for node in nodes for limit in _limits(node, steps)), default=None)


def _limits(node: ir.Node, steps: Steps) -> Iterator[int]:
    if kind(node) == GQA and attribute(node, "do_rotary") and steps.origin(operand(node, 7)) == Origin.CONSTANT:
        yield steps.first.shape(operand(node, 7))[0]
    elif kind(node) == "RotaryEmbedding" and optional(node, 3) is not None:
        yield steps.first.shape(operand(node, 1))[0]
    elif kind(node) in ("Gather", "GatherElements", "Slice"):
        table = operand(node, 0)
        if steps.origin(table) == Origin.TOKENS or len({trace.shape(table) for trace in steps.near}) > 1:
            return
        shape = steps.first.shape(table)
        if kind(node) == "Slice":
            shapes = zip(*(trace.shape(node.outputs[0]) for trace in steps.near), strict=True)
            yield from (size for size, found in zip(shape, shapes, strict=True) if len(set(found)) > 1)
        elif steps.origin(indices := operand(node, 1)) == Origin.STEP:
            offsets = {int(trace.array(indices).max(initial=0)) + 1 - trace.total for trace in steps.near}
            if len(offsets) == 1:
                yield shape[attribute(node, "axis", 0)] - offsets.pop()
