"""What the fused attention ops share: keys and values come with a past of their own, or after Concat(past, new)."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from kvplug.graph.toolkit import PAST_INPUT, Builder, Refusal, attribute, kind, name_of, operand, optional
from kvplug_export.rewriting.analysis import Cache, Steps
from kvplug_export.rewriting.attention.chains import CachedOperand, cached_operand
from kvplug_export.rewriting.attention.layer import Layer, LayerReport, Operands
from kvplug_export.rewriting.subgraphs import by_token


class FusedAttention:
    """The caches, sizes and operands of an Attention, MultiHeadAttention or GroupQueryAttention node."""

    def __init__(self, node: ir.Node, steps: Steps, heads: int) -> None:
        self.node = node
        self.heads = heads
        self.has_past = optional(node, PAST_INPUT[kind(node)]) is not None
        self.is_packed = optional(node, 1) is None
        self._shape = steps.first.shape
        self._by_batch = steps.interface.by_batch
        self._key_gain = 1.0
        self._cached: Sequence[CachedOperand] = ()
        if self.has_past:
            self._read_own_past(steps.interface.caches)
        else:
            self._read_concats(steps)
        if heads % self.kv_heads:
            raise Refusal(node, f"has {heads} heads, which is not a multiple of its {self.kv_heads} KV heads.")

    def _read_own_past(self, caches: Mapping[ir.Value, Cache]) -> None:
        self._caches = [caches[output] for output in self.node.outputs[1:3] if output in caches]
        if len(self._caches) != 2:
            raise Refusal(self.node, "has a past that is not an input of the graph.")
        _, self.kv_heads, _, self.key_size = self._shape(self.node.outputs[1])
        self.value_size = self._shape(self.node.outputs[2])[3]
        self._inputs = [operand(self.node, index) for index in range(1 if self.is_packed else 3)]

    def _read_concats(self, steps: Steps) -> None:
        keys, values = (
            None if self.is_packed else cached_operand(operand(self.node, index), steps) for index in (1, 2)
        )
        if keys is None or values is None or keys.kv_heads != values.kv_heads:
            raise Refusal(self.node, "attends to keys that do not come straight from a KV cache.")
        self._cached = (keys, values)
        self._key_gain, value_gain = (
            item.gain(steps, self._shape(item.value), "hps" if len(self._shape(item.value)) == 4 else "phs")
            for item in self._cached
        )
        if value_gain != 1:
            raise Refusal(self.node, "takes values that are scaled after their cache.")
        self._caches = [keys.cache, values.cache]
        self.kv_heads, self.key_size, self.value_size = keys.kv_heads, keys.size, values.size
        self._inputs = [operand(self.node, 0), keys.new, values.new]

    def operands(self, op: Builder, positions: ir.Value) -> Sequence[ir.Value]:
        """Return the step's queries, keys and values, each as `[tokens, heads, size]`."""
        query = self._inputs[0]
        rank = len(self._shape(query))
        heads = (self.heads, self.kv_heads, self.kv_heads)
        sizes = (self.key_size, self.key_size, self.value_size)
        if self._cached:
            return self._by_token(op, query, heads[0], sizes[0]), *(item.by_token(op) for item in self._cached)
        if not self.is_packed:
            parts = zip(self._inputs, heads, sizes, strict=True)
            return [self._by_token(op, value, count, size) for value, count, size in parts]
        if rank == 5:  # [batch, tokens, heads, 3, size]
            return op.many("Split", 3, by_token(op, query, self.heads, 3 * self.key_size), sizes, axis=2)
        return op.many("Split", 3, by_token(op, query, sum(heads), self.key_size), heads, axis=1)

    def _by_token(self, op: Builder, value: ir.Value, heads: int, size: int) -> ir.Value:
        return by_token(op, value, heads, size, heads_first=len(self._shape(value)) == 4 and not self._by_batch)

    def layer(
        self,
        operands: Operands | None = None,
        features: Sequence[str] = (),
        constants: Sequence[ir.Value] = (),
        **found: Any,
    ) -> Layer:
        """Describe the node as a layer. `constants` are what `operands` reads besides the queries, keys and values."""
        node = self.node
        if any(value.uses() for value in node.outputs[3:]):
            raise Refusal(node, "gives out its scores, which are in use.")
        form = ", ".join([node.op_type, "packed QKV", *features] if self.is_packed else [node.op_type, *features])
        scale = self._key_gain * (attribute(node, "scale") or self.key_size**-0.5)
        sizes = self.heads, self.kv_heads, self.key_size, self.value_size
        return Layer(
            report=LayerReport(name_of(node), form, *sizes, scale, softcap=attribute(node, "softcap", 0.0), **found),
            keys=self._caches[0],
            values=self._caches[1],
            inputs=[self._inputs[0], *constants, *self._inputs],
            operands=operands or self.operands,
            output=node.outputs[0],
            heads_first=len(self._shape(node.outputs[0])) == 4,
            fixed_buffer=bool(attribute(node, "sliding_window_cache")),
        )
