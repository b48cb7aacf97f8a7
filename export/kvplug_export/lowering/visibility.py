"""Which positions each token sees, as a dense mask over all the room that a sequence may fill."""

from functools import cached_property
from typing import Any

import onnx_ir as ir

from kvplug_export.lowering.pieces import INT64, Builder, cast, count_to, reshape, size_of


class StepLayout:
    """Per-token values are `[tokens, 1]`, and per-sequence values `[batch, 1]`, to broadcast against `positions`."""

    def __init__(
        self, op: Builder, tokens: ir.Value, room: ir.Value, seq_lens: ir.Value, bounds: ir.Value, window: int
    ) -> None:
        self.op, self.tokens, self.window = op, tokens, window
        self.positions = count_to(op, room)
        bounds, batch = op.Unsqueeze(cast(op, bounds, INT64), [1]), size_of(op, seq_lens, 0)
        self.firsts, ends = op.Slice(bounds, [0], batch, [0]), op.Slice(bounds, [1], op.Add(batch, 1), [0])
        self.lengths = op.Unsqueeze(cast(op, seq_lens, INT64), [1])
        self.counts = op.Sub(ends, self.firsts)
        self.pasts = op.Sub(self.lengths, self.counts)

        index = count_to(op, tokens)
        ended = op.ReduceSum(op.Cast(op.LessOrEqual(ends, index), to=INT64), [0], keepdims=0)
        self.is_real = op.Unsqueeze(op.Less(ended, batch), [1])
        self.owner = op.Min(ended, op.Sub(batch, 1))  # padding borrows the last sequence, and sees nothing of it
        self.index_in_step = op.Sub(op.Unsqueeze(index, [1]), self.of_owner(self.firsts))

    def of_owner(self, per_sequence: ir.Value) -> Any:
        return self.op.Gather(per_sequence, self.owner)

    @cached_property
    def live(self) -> Any:
        """`[batch, room]`: the positions that some token of the sequence may see."""
        op, window = self.op, self.window
        live = op.And(op.Less(self.positions, self.lengths), op.Greater(self.counts, 0))
        return op.And(live, op.Greater(self.positions, op.Sub(self.pasts, window))) if window else live

    def visible(self, causal: bool, tree_mask: ir.Value | None) -> Any:
        """`[tokens, room]`"""
        op, window = self.op, self.window
        if not causal:
            return op.And(self.is_real, op.Less(self.positions, self.of_owner(self.lengths)))
        # Both count from the sequence's first token of this step, so earlier keys are negative.
        query, key = self.index_in_step, op.Sub(self.positions, self.of_owner(self.pasts))
        visible = op.And(self.is_real, op.LessOrEqual(key, query))
        if tree_mask is not None:
            shown, query, key = self._through_tree(tree_mask, query, key)
            visible = op.And(visible, shown)
        return op.And(visible, op.Greater(key, op.Sub(query, window))) if window else visible

    def _through_tree(self, tree_mask: ir.Value, query: ir.Value, key: ir.Value) -> tuple[Any, Any, Any]:
        """What the tree shows, and the queries' and keys' depths in it."""
        op = self.op
        width = op.Mul(size_of(op, tree_mask, 1), 32)
        # Arithmetic, because not every runtime has the bitwise ops.
        words = op.Unsqueeze(op.Add(cast(op, tree_mask, INT64), 2**32), [2])
        bits = reshape(op, op.Mod(op.Div(words, [2**bit for bit in range(32)]), 2), self.tokens, width)
        depth = op.ReduceSum(op.Where(op.Less(count_to(op, width), query), bits, 0), [1])

        is_tree = op.LessOrEqual(self.of_owner(self.counts), width)
        in_tree = op.And(is_tree, op.GreaterOrEqual(key, 0))
        bit = op.GatherElements(bits, op.Min(op.Max(key, 0), op.Sub(width, 1)), axis=1)
        key_token = op.Min(op.Max(op.Add(self.of_owner(self.firsts), key), 0), op.Sub(self.tokens, 1))
        key_depth = op.Gather(op.Squeeze(depth, [1]), key_token)
        shown = op.Or(op.Not(in_tree), op.Equal(bit, 1))
        return shown, op.Where(is_tree, depth, query), op.Where(in_tree, key_depth, key)
