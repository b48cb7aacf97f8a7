"""Where the recurrent ops' sequences start, and which slots they read and write."""

import onnx_ir as ir

from kvplug.graph.toolkit import FLOAT, INT64, Builder


class StateSlots:
    """The slots of one step in one pool. Padding counts as one more sequence, which starts from zeros."""

    def __init__(
        self, op: Builder, pool: ir.Value, initial_slots: ir.Value, slot_mapping: ir.Value, cu_seqlens_q: ir.Value
    ) -> None:
        self.op = op
        self._pool = pool
        self.tokens = op.arange(op.size(slot_mapping, 0))

        self._starts = op.cast(cu_seqlens_q, INT64)
        batch = op.size(initial_slots, 0)
        self._ends = op("Slice", self._starts, [1], op("Add", batch, 1), [0])
        self._is_real = op("Less", self.tokens, op("Gather", self._starts, batch))

        # The pool with a state of zeros in front. That is what a negative slot reads, and a sequence with no token.
        zeros = op("ConstantOfShape", op("Concat", [1], op("Shape", pool, start=1), axis=0))
        self.readable = op("Concat", zeros, pool, axis=0)
        has_tokens = op("Less", op("Slice", self._starts, [0], batch, [0]), self._ends)
        rows = op("Max", op("Add", op.cast(initial_slots, INT64), 1), 0)
        self._rows = op("Concat", op("Where", has_tokens, rows, 0), [0], axis=0)

        # The token that writes each slot, or -1.
        writes = op("Equal", op("Unsqueeze", op.arange(op.size(pool, 0)), [1]), op.cast(slot_mapping, INT64))
        counted_from_one = op("Where", writes, op("Add", self.tokens, 1), 0)
        self.writers = op("Sub", op("ReduceSum", counted_from_one, [1], keepdims=0), 1)

    def origins(self, tokens: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return the first token of each token's sequence, and the row of `readable` with its initial state."""
        op = self.op
        has_ended = op("LessOrEqual", self._ends, op("Unsqueeze", tokens, [1]))
        sequences = op("ReduceSum", op.cast(has_ended, INT64), [1], keepdims=0)
        return op("Gather", self._starts, sequences), op("Gather", self._rows, sequences)

    def results(self, output: ir.Value, states: ir.Value, rank: int, dtype: ir.DataType) -> list[ir.Value]:
        """Return an op's outputs, from a float32 `output` of this rank and a state for each of `writers`."""
        op = self.op
        output = op("Where", op("Unsqueeze", self._is_real, [*range(1, rank)]), output, 0.0)
        is_written = op("Unsqueeze", op("GreaterOrEqual", self.writers, 0), [*range(1, rank + 1)])
        return [op.cast(output, dtype, FLOAT), op("Where", is_written, states, self._pool)]
