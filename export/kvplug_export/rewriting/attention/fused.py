"""What the fused attention ops share: keys and values come with a past of their own, or after Concat(past, new)."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from kvplug.graph.nodes import Builder, Refusal, attribute, kind, name_of, operand, optional
from kvplug_export.rewriting.analysis.interface import Cache
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.attention.chains import Cached, cached
from kvplug_export.rewriting.attention.layer import Layer, LayerReport, Operands, by_token
from kvplug_export.rewriting.op_kinds import PAST_INPUT


class Fused:
    def __init__(self, node: ir.Node, caches: Mapping[ir.Value, Cache], steps: Steps, heads: int) -> None:
        self.node, self.heads, self._steps = node, heads, steps
        self.has_past = optional(node, PAST_INPUT[kind(node)]) is not None
        self.is_packed = optional(node, 1) is None
        self._query, self._gain = operand(node, 0), 1.0
        self._cached: Sequence[Cached] = ()
        if self.has_past:
            self._read_own_past(caches)
        else:
            self._read_concats(caches)
        if heads % self.kv_heads:
            raise Refusal(node, f"has {heads} heads, which is not a multiple of its {self.kv_heads} KV heads.")

    def _read_own_past(self, caches: Mapping[ir.Value, Cache]) -> None:
        outputs, shape = self.node.outputs[1:3], self._steps.first.shape
        if sum(output in caches for output in outputs) != 2:
            raise Refusal(self.node, "has a past that is not an input of the graph.")
        self._caches = [caches[output] for output in outputs]
        (_, self.kv_heads, _, self.key_size), self.value_size = shape(outputs[0]), shape(outputs[1])[3]
        self._inputs = [operand(self.node, index) for index in range(1 if self.is_packed else 3)]

    def _read_concats(self, caches: Mapping[ir.Value, Cache]) -> None:
        steps = self._steps
        keys, values = (None if self.is_packed else cached(operand(self.node, at), caches, steps) for at in (1, 2))
        if keys is None or values is None or keys.kv_heads != values.kv_heads:
            raise Refusal(self.node, "attends to keys that do not come straight from a KV cache.")
        gains = []
        for item in (keys, values):
            shape = steps.first.shape(item.value)
            gains.append(item.gain(steps, shape, "hps" if len(shape) == 4 else "phs"))
        if gains[1] != 1:
            raise Refusal(self.node, "takes values that are scaled after their cache.")
        self._caches, self._cached, self._gain = [keys.cache, values.cache], (keys, values), gains[0]
        self.kv_heads, self.key_size, self.value_size = keys.kv_heads, keys.size, values.size
        self._inputs = [self._query, keys.new, values.new]

    def operands(self, op: Builder, positions: ir.Value) -> Sequence[ir.Value]:
        ranks = [len(self._steps.first.shape(value)) for value in self._inputs]
        heads, sizes = (self.heads, self.kv_heads, self.kv_heads), (self.key_size, self.key_size, self.value_size)
        if self._cached:
            query = by_token(op, self._query, self.heads, self.key_size, ranks[0] == 4)
            return query, *(item.by_token(op, rank) for item, rank in zip(self._cached, ranks[1:], strict=True))
        if not self.is_packed:
            parts = zip(self._inputs, heads, sizes, ranks, strict=True)
            return [by_token(op, value, count, size, rank == 4) for value, count, size, rank in parts]
        if ranks[0] == 5:  # [batch, tokens, heads, 3, size]
            return op.many("Split", 3, by_token(op, self._query, self.heads, 3 * self.key_size), sizes, axis=2)
        return op.many("Split", 3, by_token(op, self._query, sum(heads), self.key_size), heads, axis=1)

    def layer(
        self,
        operands: Operands | None = None,
        features: Sequence[str] = (),
        constants: Sequence[ir.Value] = (),
        **found: Any,
    ) -> Layer:
        """`constants` are what `operands` reads beyond the queries, keys and values."""
        node, output = self.node, self.node.outputs[0]
        if any(value.uses() for value in node.outputs[3:]):
            raise Refusal(node, "gives out its scores, which are in use.")
        form = ", ".join([node.op_type, *["packed QKV"] * self.is_packed, *features])
        scale = self._gain * (attribute(node, "scale") or self.key_size**-0.5)
        sizes = self.heads, self.kv_heads, self.key_size, self.value_size
        return Layer(
            LayerReport(name_of(node), form, *sizes, scale, softcap=attribute(node, "softcap", 0.0), **found),
            self._caches[0],
            self._caches[1],
            [self._query, *constants, *self._inputs],
            operands or self.operands,
            output,
            heads_first=len(self._steps.first.shape(output)) == 4,
            fixed_buffer=bool(attribute(node, "sliding_window_cache")),
        )
