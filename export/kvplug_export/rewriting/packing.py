"""Making the nodes outside attention work on packed tokens, which pass through them as a batch of one.

Those nodes must then depend on neither the past, nor the attention mask, nor a token's row in the step. So each of
their inputs that does is replaced with a constant, or is computed from `input_ids` and `position_ids`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import SHAPE_INPUTS, Builder, Refusal, attribute, describe, kind, operand
from kvplug_export.rewriting.analysis import Origin, Steps, check_keeps_tokens_apart, token_axis

LARGEST_FOLDED = 4096  # elements


@dataclass
class Packing:
    op: Builder
    steps: Steps
    ids: ir.Value
    positions: ir.Value
    _replacements: dict[ir.Value, ir.Value | None] = field(default_factory=dict)

    def pack(self, nodes: Sequence[ir.Node], rebuilt: Mapping[ir.Value, Sequence[ir.Value]]) -> list[ir.Node]:
        """Pack the nodes that the logits need, and return them.

        `rebuilt` maps each value that the caller will compute anew to the values that it will be computed from.
        """
        # Each value that is needed, and the nearest node that needs it for the tokens' data.
        needed: dict[ir.Value, ir.Node] = {}
        kept = []
        for node in reversed(nodes):
            wanted = [value for value in node.outputs if value in needed or value is self.steps.interface.logits]
            if not wanted or (origin := self.steps.origin(wanted[0])) == Origin.CONSTANT:
                continue
            user = node if origin == Origin.TOKENS else needed[wanted[0]]
            if len(wanted) == 1 and wanted[0] in rebuilt:
                needed |= dict.fromkeys(rebuilt[wanted[0]], user)
            else:
                needed |= dict.fromkeys(self._pack_node(node, user), user)
                kept.append(node)
        for value in self.op.graph.inputs:
            if value in needed:
                raise Refusal(needed[value], f"reads the input '{value.name}' outside attention.")
        return kept

    def _pack_node(self, node: ir.Node, user: ir.Node) -> list[ir.Value]:
        """Replace the node's inputs that depend on the step, and return the others."""
        if kind(node) in ("Shape", "Size", "Range"):
            raise _depends_on_length(user, node)
        changes = {
            index: self._replacement(node, index, user) for index, value in enumerate(node.inputs) if value is not None
        }
        staying = [operand(node, index) for index, new in changes.items() if new is None]
        is_table = kind(node) == "Gather" and changes[0] is not None and changes[0].is_initializer()
        data = [operand(node, index) for index in changes if index not in SHAPE_INPUTS.get(kind(node), ())]
        check_keeps_tokens_apart(node, data[1:] if is_table else data, self.steps)
        for index, new in changes.items():
            if new is not None:
                node.replace_input_with(index, new)
        return staying

    def _replacement(self, node: ir.Node, index: int, user: ir.Node) -> ir.Value | None:
        value = operand(node, index)
        if value is self.steps.interface.ids:
            return self._shaped_like(node, value, self.ids)
        if self.steps.origin(value) != Origin.STEP:
            return None
        if (kind(node), index) == ("Reshape", 1):
            return self.op.constant(self._open_shape(node, node.outputs[0]))
        if index in SHAPE_INPUTS.get(kind(node), ()):
            return self._sizes(value, node, user)
        if (kind(node), index) == ("Gather", 0) and (table := self._whole_table(node)) is not None:
            return table
        if value not in self._replacements:
            self._replacements[value] = self._data(node, value)
        return self._replacements[value]

    def _data(self, node: ir.Node, value: ir.Value) -> ir.Value | None:
        if self.steps.first.spec(value).size <= LARGEST_FOLDED and (array := self.steps.constant(value)) is not None:
            return self.op.constant(array)
        if (offset := self.steps.position_offset(value)) is not None:
            return self._shaped_like(node, value, self.op("Add", self.positions, offset) if offset else self.positions)
        if (producer := value.producer()) is not None and kind(producer) == "Slice":
            return self._rows_by_position(producer)
        return None

    def _rows_by_position(self, node: ir.Node) -> ir.Value | None:
        """Turn `table[past : past + tokens]` into `table[position_ids]`."""
        steps = self.steps
        table = operand(node, 0)
        value = node.outputs[0]
        axes = [axis for axis, size in enumerate(steps.first.shape(value)) if size != steps.far.shape(value)[axis]]
        if len(axes) != 1 or steps.origin(table) == Origin.TOKENS:
            return None
        whole = steps.far.array(table)
        if whole.shape[axes[0]] < steps.far.total or not all(
            np.array_equal(trace.array(value), whole.take(trace.positions, axes[0])) for trace in steps.all
        ):
            return None
        return self.op("Gather", whole, self.positions, axis=axes[0])

    def _whole_table(self, lookup: ir.Node) -> ir.Value | None:
        """Return the whole table of `table[:total][positions]`, where only its length depends on the step."""
        table = operand(lookup, 0)
        axis = attribute(lookup, "axis", 0)
        if any(trace.shape(table)[axis] != trace.total for trace in self.steps.all):
            return None
        whole = self.steps.far.array(table)
        if all(np.array_equal(trace.array(table), whole.take(range(trace.total), axis)) for trace in self.steps.near):
            return self.op.constant(whole)
        return None

    def _sizes(self, value: ir.Value, node: ir.Node, user: ir.Node) -> ir.Value:
        """Compute a tensor of sizes from the number of packed tokens. Each must be `slope * tokens + base`."""
        one, other = self.steps.near[:2]
        slope = (other.array(value) - one.array(value)) // (other.tokens - one.tokens)
        base = one.array(value) - slope * one.tokens
        if any(not np.array_equal(trace.array(value), slope * trace.tokens + base) for trace in self.steps.all):
            raise _depends_on_length(user, node)
        if not slope.any():
            return self.op.constant(base)
        count = self.op.cast(self._count, one.spec(value).dtype, ir.DataType.INT64)
        return self.op("Add", self.op("Mul", count, slope), base)

    @cached_property
    def _count(self) -> ir.Value:
        return self.op("Squeeze", self.op("Shape", self.ids))

    def _shaped_like(self, node: ir.Node, value: ir.Value, flat: ir.Value) -> ir.Value:
        shaped = self.op("Reshape", flat, self._open_shape(node, value))
        return self.op.cast(shaped, self.steps.first.spec(value).dtype, ir.DataType.INT64)

    def _open_shape(self, node: ir.Node, value: ir.Value) -> Array:
        """Return the value's shape, with -1 for the axis of tokens."""
        shape = np.array(self.steps.first.shape(value), np.int64)
        if (axis := token_axis(node, value, self.steps)) is not None:
            shape[axis] = -1
        return shape


def _depends_on_length(user: ir.Node, node: ir.Node) -> Refusal:
    through = "" if node is user else f", through {describe(node)}"
    return Refusal(
        user, f"depends on the length of the step or of the past{through}. Packed tokens have only their own positions."
    )
