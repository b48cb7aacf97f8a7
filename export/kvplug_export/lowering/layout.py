"""Which keys each token of a step sees, and where they are.

Every sequence is padded to the same `capacity`: the number of positions that a row of the block table can hold.
"""

import onnx_ir as ir

from kvplug.graph.toolkit import FLOAT, INT64, Builder


def table_capacity(op: Builder, block_table: ir.Value, cache: ir.Value) -> ir.Value:
    return op("Mul", op.size(block_table, 1), op.size(cache, 1))


class StepLayout:
    """The indices and masks of one step.

    Per-token values are `[tokens, 1]`, and per-sequence values `[batch, 1]`, to broadcast against `positions`.
    """

    def __init__(
        self, op: Builder, tokens: ir.Value, capacity: ir.Value, seq_lens: ir.Value, cu_seqlens_q: ir.Value, window: int
    ) -> None:
        self.op = op
        self.tokens = tokens
        self.window = window
        self.positions = op.arange(capacity)
        batch = op.size(seq_lens, 0)
        bounds = op("Unsqueeze", op.cast(cu_seqlens_q, INT64), [1])
        self.starts = op("Slice", bounds, [0], batch, [0])
        ends = op("Slice", bounds, [1], op("Add", batch, 1), [0])
        self.seq_lens = op("Unsqueeze", op.cast(seq_lens, INT64), [1])
        self.query_lens = op("Sub", ends, self.starts)
        self.past_lens = op("Sub", self.seq_lens, self.query_lens)

        index = op.arange(tokens)
        ended = op("ReduceSum", op.cast(op("LessOrEqual", ends, index), INT64), [0], keepdims=0)
        self.is_real = op("Unsqueeze", op("Less", ended, batch), [1])
        # Each token's sequence. Padding is given the last one, and sees nothing of it.
        self.sequence = op("Min", ended, op("Sub", batch, 1))
        self.query_index = op("Sub", op("Unsqueeze", index, [1]), self._per_token(self.starts))

        # [batch, capacity]: the positions that some token of the sequence may see.
        self.live = op("And", op("Less", self.positions, self.seq_lens), op("Greater", self.query_lens, 0))
        if window:
            self.live = op("And", self.live, op("Greater", self.positions, op("Sub", self.past_lens, window)))

    def slots(self, block_table: ir.Value, cache: ir.Value, offsets: ir.Value | None = None) -> ir.Value:
        """Return each position's slot, as `[batch, capacity]`. `offsets` are the positions of the first keys."""
        op = self.op
        block_size = op.size(cache, 1)
        positions = self.positions
        if offsets is not None:
            positions = op("Add", positions, op("Unsqueeze", op.cast(offsets, INT64), [1]))
        positions = op("Where", self.live, positions, 0)
        blocks = op("GatherElements", op.cast(block_table, INT64), op("Div", positions, block_size), axis=1)
        return op("Add", op("Mul", blocks, block_size), op("Mod", positions, block_size))

    def gather(self, rows: ir.Value, indices: ir.Value) -> ir.Value:
        """Return the rows at `indices`, as float32 `[batch, capacity, kv_heads, size]`. Untyped rows are float32.

        Unused indices may be out of range. Their rows become 0, since a zero attention weight would not stop a NaN.
        """
        op = self.op
        gathered = op.cast(op("Gather", rows, op("Where", self.live, indices, 0)), FLOAT, rows.dtype or FLOAT)
        return op("Where", op("Unsqueeze", self.live, [2, 3]), gathered, 0.0)

    def visible(self, causal: bool, tree_mask: ir.Value | None) -> ir.Value:
        """Return the attention mask, as `[tokens, capacity]`."""
        op = self.op
        if not causal:
            return op("And", self.is_real, op("Less", self.positions, self._per_token(self.seq_lens)))
        # Both count from the sequence's first token of this step, so earlier keys are negative.
        query = self.query_index
        key = op("Sub", self.positions, self._per_token(self.past_lens))
        visible = op("And", self.is_real, op("LessOrEqual", key, query))
        if tree_mask is not None:
            shown, query, key = self._apply_tree(tree_mask, query, key)
            visible = op("And", visible, shown)
        return op("And", visible, op("Greater", key, op("Sub", query, self.window))) if self.window else visible

    def _apply_tree(self, tree_mask: ir.Value, query: ir.Value, key: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Return the keys that the tree mask shows, and the depths of the queries and the keys in the tree."""
        op = self.op
        width = op("Mul", op.size(tree_mask, 1), 32)
        # The bits are unpacked by arithmetic, because not every runtime has the bitwise ops.
        words = op("Unsqueeze", op("Add", op.cast(tree_mask, INT64), 2**32), [2])
        bits = op.reshape(op("Mod", op("Div", words, [2**bit for bit in range(32)]), 2), self.tokens, width)
        depth = op("ReduceSum", op("Where", op("Less", op.arange(width), query), bits, 0), [1])

        is_tree = op("LessOrEqual", self._per_token(self.query_lens), width)
        in_tree = op("And", is_tree, op("GreaterOrEqual", key, 0))
        bit = op("GatherElements", bits, self._clamp(key, width), axis=1)
        key_token = self._clamp(op("Add", self._per_token(self.starts), key), self.tokens)
        key_depth = op("Gather", op("Squeeze", depth, [1]), key_token)
        shown = op("Or", op("Not", in_tree), op("Equal", bit, 1))
        return shown, op("Where", is_tree, depth, query), op("Where", in_tree, key_depth, key)

    def _per_token(self, per_sequence: ir.Value) -> ir.Value:
        return self.op("Gather", per_sequence, self.sequence)

    def _clamp(self, index: ir.Value, size: ir.Value) -> ir.Value:
        return self.op("Min", self.op("Max", index, 0), self.op("Sub", size, 1))
