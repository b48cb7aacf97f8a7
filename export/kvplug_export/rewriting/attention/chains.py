"""Following the tokens' data backwards through the graph, such as from attention to its caches."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import DATA_MOVEMENT, Builder, Refusal, kind, operand
from kvplug_export.rewriting.analysis import Cache, Origin, Steps


def chain(value: ir.Value, steps: Steps) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Walk back from `value` for as long as one input depends on the tokens, and yield each node with that input."""
    while (node := value.producer()) is not None:
        # A softmax is guarded by `x - max(x)` before it, and by `where(isnan(x), 0, x)` after it.
        inputs = steps.token_inputs(node)
        inputs = [item for item in inputs if not _is_guard(item, inputs)]
        if len(inputs) != 1:
            return
        value = inputs[0]
        yield node, value


def _is_guard(value: ir.Value, others: list[ir.Value]) -> bool:
    node = value.producer()
    return node is not None and kind(node) in ("IsNaN", "ReduceMax") and node.inputs[0] in others


def factor(node: ir.Node, steps: Steps) -> float | None:
    """Return the number by which the node multiplies the tokens' data, if that is all that it does."""
    if kind(node) not in ("Mul", "Div"):
        return None
    other = operand(node, 1 if kind(node) == "Div" or steps.origin(operand(node, 0)) == Origin.TOKENS else 0)
    if steps.first.spec(other).size != 1 or (array := steps.constant(other)) is None or not array.item():
        return None
    return float(array.item()) if kind(node) == "Mul" else 1 / float(array.item())


class CachedOperand(NamedTuple):
    """Keys or values as attention reads them, after Concat(past, new)."""

    cache: Cache
    value: ir.Value
    nodes: list[tuple[ir.Node, ir.Value]]  # from the Concat on
    kv_heads: int
    size: int
    rank: int  # of the Concat

    @property
    def new(self) -> ir.Value:
        return operand(self.cache.extender, 1)

    def by_token(self, op: Builder) -> ir.Value:
        """Return the step's own rows as `[tokens, kv_heads, size]`."""
        others = [axis for axis in range(self.rank) if axis != self.cache.axis]
        moved = op("Transpose", self.new, perm=[self.cache.axis, *others])
        return op("Reshape", moved, [-1, self.kv_heads, self.size])

    def gain(self, steps: Steps, shape: Sequence[int], order: str) -> float:
        """Return the factor that is applied between the cache and attention, and refuse any other change.

        Besides being scaled, each KV head may only be repeated for its group of query heads. This is checked by passing
        numbered elements through the nodes. Attention broadcasts the result to `shape`, whose axes are in `order`: `h`
        for head, `p` for position and `s` for size.
        """
        trace = steps.first
        extended = trace.spec(self.cache.extended)
        labels: Array = np.arange(extended.size).reshape(extended.shape)
        rows = np.moveaxis(labels, self.cache.axis, 0).reshape(trace.total, self.kv_heads, self.size)
        gain = 1.0
        for node, data in self.nodes:
            if (number := factor(node, steps)) is not None:
                gain *= number
            elif kind(node) in DATA_MOVEMENT and len(node.outputs) == 1:
                (labels,) = trace.run(node, {data: labels})
            elif kind(node) != "Cast":
                raise Refusal(node, "changes keys or values between their cache and attention.")
        expected = np.einsum(f"phs->{order}", rows.repeat(math.prod(shape) // rows.size, axis=1))
        if not np.array_equal(np.broadcast_to(labels, shape).ravel(), expected.ravel()):
            raise Refusal(
                self.cache.extender, "is not read with each KV head serving a run of neighbouring query heads."
            )
        if steps.far.spec(self.value).size * trace.total != labels.size * steps.far.total:
            raise Refusal(self.cache.extender, "is cut short on its way to attention. A window must be in the mask.")
        return gain


def cached_operand(value: ir.Value, steps: Steps) -> CachedOperand | None:
    """Trace `value` back to a cache's Concat, or return None if it does not come from one."""
    caches = steps.interface.caches
    links = list(takewhile(lambda link: caches.keys().isdisjoint(link[0].outputs), chain(value, steps)))
    source = links[-1][1] if links else value
    if source not in caches or kind(source.producer()) != "Concat":
        return None
    *leading, size = np.delete(steps.first.shape(source), caches[source].axis).tolist()
    return CachedOperand(caches[source], value, links[::-1], math.prod(leading), size, len(leading) + 2)
