"""Following the tokens' data backwards, and the way from a cache to attention."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.nodes import Builder, Refusal, kind, operand
from kvplug_export.rewriting.analysis.interface import Cache
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.analysis.trace import Origin
from kvplug_export.rewriting.op_kinds import RESHAPES

MOVES = {*RESHAPES, "Transpose", "Expand", "Tile", "Slice", "Gather", "Concat"}


def chain(value: ir.Value, steps: Steps) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Back from `value`, for as long as one input carries the tokens: each node, and that input."""
    while (node := value.producer()) is not None:
        carriers = steps.carriers(node)
        # A softmax is guarded by `x - max(x)` before it, and by `where(isnan(x), 0, x)` after it.
        carriers = [item for item in carriers if not _is_guard(item, carriers)]
        if len(carriers) != 1:
            return
        yield node, carriers[0]
        value = carriers[0]


def _is_guard(value: ir.Value, others: list[ir.Value]) -> bool:
    node = value.producer()
    return node is not None and kind(node) in ("IsNaN", "ReduceMax") and node.inputs[0] in others


def factor(node: ir.Node, steps: Steps) -> float | None:
    """The one number by which the node multiplies the tokens' data, if that is what it does."""
    if kind(node) not in ("Mul", "Div"):
        return None
    other = operand(node, 1 if kind(node) == "Div" or steps.origin(operand(node, 0)) == Origin.TOKENS else 0)
    if steps.first.spec(other).size != 1 or (array := steps.constant(other)) is None or not array.item():
        return None
    return float(array.item()) ** (1 if kind(node) == "Mul" else -1)


class Cached(NamedTuple):
    """Keys or values as attention reads them, after Concat(past, new)."""

    cache: Cache
    value: ir.Value
    nodes: list[tuple[ir.Node, ir.Value]]  # from the Concat on
    kv_heads: int
    size: int

    @property
    def new(self) -> ir.Value:
        return operand(self.cache.joiner, 1)

    def by_token(self, op: Builder, rank: int) -> ir.Value:
        moved = op("Transpose", self.new, perm=[self.cache.axis, *np.delete(range(rank), self.cache.axis).tolist()])
        return op("Reshape", moved, [-1, self.kv_heads, self.size])

    def gain(self, steps: Steps, shape: Sequence[int], order: str) -> float:
        """What it is multiplied by on the way. Beyond that it may only be repeated for each group of heads.

        Attention broadcasts it to `shape`, and takes that in `order`: by `h`ead, `p`osition and `s`ize.
        """
        trace, gain = steps.first, 1.0
        joined, heads = trace.spec(self.cache.joined), math.prod(shape) // (trace.total * self.size)
        labels: Array = np.arange(joined.size).reshape(joined.shape)
        rows = np.moveaxis(labels, self.cache.axis, 0).reshape(trace.total, self.kv_heads, self.size)
        for node, carrier in self.nodes:
            if (number := factor(node, steps)) is not None:
                gain *= number
            elif kind(node) in MOVES:
                (labels,) = trace.run(node, {carrier: labels})
            elif kind(node) != "Cast":
                raise Refusal(node, "changes keys or values between their cache and attention.")
        expected = np.einsum(f"phs->{order}", rows.repeat(heads // self.kv_heads, axis=1))
        if not np.array_equal(np.broadcast_to(labels, shape).ravel(), expected.ravel()):
            raise Refusal(self.cache.joiner, "is not read with each KV head serving a run of neighbouring query heads.")
        if steps.far.spec(self.value).size * trace.total != labels.size * steps.far.total:
            raise Refusal(self.cache.joiner, "is cut short on its way to attention. A window must be in the mask.")
        return gain


def cached(value: ir.Value, caches: Mapping[ir.Value, Cache], steps: Steps) -> Cached | None:
    nodes, source = [], value
    for link in chain(value, steps):
        if source in caches:
            break
        nodes.append(link)
        source = link[1]
    if source not in caches or kind(source.producer()) != "Concat":
        return None
    *leading, size = np.delete(steps.first.shape(source), caches[source].axis).tolist()
    return Cached(caches[source], value, nodes[::-1], math.prod(leading), size)
