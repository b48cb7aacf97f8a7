"""Making what stays of the source graph work on packed tokens, which pass through it as a batch of one.

It must then owe nothing to the past, the attention mask or a token's row in the step.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.nodes import Builder, Refusal, attribute, describe, kind, operand
from kvplug_export.rewriting.analysis.interface import Interface
from kvplug_export.rewriting.analysis.mixing import check_keeps_tokens_apart, token_axis
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.analysis.trace import SIZES, Origin

LARGEST_FOLDED = 4096


class Packing:
    def __init__(self, op: Builder, steps: Steps, interface: Interface, ids: ir.Value, positions: ir.Value) -> None:
        self._op, self._steps, self._interface, self._ids, self._positions = op, steps, interface, ids, positions
        self._made: dict[ir.Value, ir.Value | None] = {}

    def pack(self, nodes: Sequence[ir.Node], bridges: Mapping[ir.Value, Sequence[ir.Value]]) -> list[ir.Node]:
        """Returns the nodes that stay. `bridges` are the values that will be made anew, and what from."""
        # Each value that is needed, and the nearest node that needs it for the tokens' data.
        needed: dict[ir.Value, ir.Node] = {}
        kept = []
        for node in reversed(nodes):
            wanted = [value for value in node.outputs if value in needed or value is self._interface.logits]
            if not wanted or (origin := self._steps.origin(wanted[0])) == Origin.CONSTANT:
                continue
            user = node if origin == Origin.TOKENS else needed[wanted[0]]
            if len(wanted) == 1 and wanted[0] in bridges:
                needed |= dict.fromkeys(bridges[wanted[0]], user)
            else:
                needed |= dict.fromkeys(self._pack_node(node, user), user)
                kept.append(node)
        for value in self._op.graph.inputs:
            if value in needed:
                raise Refusal(needed[value], f"reads the input '{value.name}' outside attention.")
        return kept

    def _pack_node(self, node: ir.Node, user: ir.Node) -> list[ir.Value]:
        """Returns the inputs that stay."""
        if kind(node) in ("Shape", "Size", "Range"):
            raise _depends_on_length(user, node)
        changes = {
            index: self._stand_in(node, index, user) for index, value in enumerate(node.inputs) if value is not None
        }
        staying = [operand(node, index) for index, new in changes.items() if new is None]
        is_table = kind(node) == "Gather" and changes[0] is not None and changes[0].is_initializer()
        data = [operand(node, index) for index in changes if index not in SIZES.get(kind(node), ())]
        check_keeps_tokens_apart(node, data[is_table:], self._steps)
        for index, new in changes.items():
            if new is not None:
                node.replace_input_with(index, new)
        return staying

    def _stand_in(self, node: ir.Node, index: int, user: ir.Node) -> ir.Value | None:
        value, steps = operand(node, index), self._steps
        if value is self._interface.ids:
            return self._shaped_like(node, value, self._ids)
        if steps.origin(value) != Origin.STEP:
            return None
        if (kind(node), index) == ("Reshape", 1):
            return self._op.constant(self._open_shape(node, node.outputs[0]))
        if index in SIZES.get(kind(node), ()):
            return self._sizes(value, node, user)
        if (kind(node), index) == ("Gather", 0) and (table := self._whole_table(node)) is not None:
            return table
        if value not in self._made:
            self._made[value] = self._data(node, value)
        return self._made[value]

    def _data(self, node: ir.Node, value: ir.Value) -> ir.Value | None:
        op, steps = self._op, self._steps
        if steps.first.spec(value).size <= LARGEST_FOLDED and (array := steps.constant(value)) is not None:
            return op.constant(array)
        if (offset := steps.position_offset(value)) is not None:
            return self._shaped_like(node, value, op("Add", self._positions, offset) if offset else self._positions)
        if (producer := value.producer()) is not None and kind(producer) == "Slice":
            return self._rows_by_position(producer)
        return None

    def _rows_by_position(self, node: ir.Node) -> ir.Value | None:
        """`table[past : past + tokens]`"""
        table, value, steps = operand(node, 0), node.outputs[0], self._steps
        axes = [axis for axis, size in enumerate(steps.first.shape(value)) if size != steps.far.shape(value)[axis]]
        if len(axes) != 1 or steps.origin(table) == Origin.TOKENS:
            return None
        whole = steps.far.array(table)
        if whole.shape[axes[0]] < steps.far.total or not all(
            np.array_equal(trace.array(value), whole.take(trace.positions, axes[0])) for trace in steps.all
        ):
            return None
        return self._op("Gather", whole, self._positions, axis=axes[0])

    def _whole_table(self, lookup: ir.Node) -> ir.Value | None:
        """`table[:total][positions]`, where the table only grows with the sequence."""
        table, axis, steps = operand(lookup, 0), attribute(lookup, "axis", 0), self._steps
        if any(trace.shape(table)[axis] != trace.total for trace in steps.all):
            return None
        whole = steps.far.array(table)
        if all(np.array_equal(trace.array(table), whole.take(range(trace.total), axis)) for trace in steps.near):
            return self._op.constant(whole)
        return None

    def _sizes(self, value: ir.Value, node: ir.Node, user: ir.Node) -> ir.Value:
        """Each must be `slope * tokens + base`."""
        one, other = self._steps.near[:2]
        slope = (other.array(value) - one.array(value)) // (other.tokens - one.tokens)
        base = one.array(value) - slope * one.tokens
        if any(not np.array_equal(trace.array(value), slope * trace.tokens + base) for trace in self._steps.all):
            raise _depends_on_length(user, node)
        if not slope.any():
            return self._op.constant(base)
        count = self._op.cast(self._count, ir.DataType.INT64, one.spec(value).dtype)
        return self._op("Add", self._op("Mul", count, slope), base)

    @cached_property
    def _count(self) -> ir.Value:
        return self._op("Squeeze", self._op("Shape", self._ids))

    def _shaped_like(self, node: ir.Node, value: ir.Value, flat: ir.Value) -> ir.Value:
        shaped = self._op("Reshape", flat, self._open_shape(node, value))
        return self._op.cast(shaped, ir.DataType.INT64, self._steps.first.spec(value).dtype)

    def _open_shape(self, node: ir.Node, value: ir.Value) -> Array:
        """With -1 for the tokens."""
        shape = np.array(self._steps.first.shape(value), np.int64)
        if (axis := token_axis(node, value, self._steps)) is not None:
            shape[axis] = -1
        return shape


def _depends_on_length(user: ir.Node, node: ir.Node) -> Refusal:
    return Refusal(
        user,
        f"depends on the length of the step or of the past{f', through {describe(node)}' * (node is not user)}. "
        "Packed tokens have only their own positions.",
    )
