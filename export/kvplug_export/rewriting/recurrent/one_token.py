"""Linear attention for one token in plain ops, as transformers computes it when it decodes.

The state `S` is `[batch, heads, rows, columns]`, and is multiplied by `exp(log_decay)` first. Then:

    the gated delta rule:  S += k * (beta * (v - sum(S * k)));  output = sum(S * q)
    Mamba-2:               S += (dt * B) * x;                   output = S @ C
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from kvplug.graph.toolkit import (
    ELEMENTWISE,
    FLOAT,
    RESHAPES,
    Builder,
    Refusal,
    kind,
    name_of,
    operand,
    optional,
    present,
    producer_of,
    readers,
)
from kvplug_export.rewriting.analysis import Origin, State, StepFailure, Steps
from kvplug_export.rewriting.recurrent.layer import LINEAR, Operands, Recurrence, RecurrenceReport
from kvplug_export.rewriting.recurrent.rows import to_rows


def read(state: State, steps: Steps) -> Recurrence:
    if not steps.interface.by_batch:
        raise StepFailure(state.updater, f"advances '{state.past.name}' by one token, whatever the step's length.")
    recurrence = _Pattern(state, steps)
    recurrence.require(len(state.shape) == 3)
    is_delta_rule = len(readers(state.updater.outputs[0])) > 1
    return recurrence.delta_rule() if is_delta_rule else recurrence.mamba2()


@dataclass(frozen=True)
class _Pattern:
    state: State
    steps: Steps

    def delta_rule(self) -> Recurrence:
        heads, key_size, value_size = self.state.shape
        decayed = self.state.updater.outputs[0]
        log_decay = self._log_decay()
        key, update = self._by_shape(self._factors(self._written()), [heads, key_size, 1], [heads, 1, value_size])
        error, beta = self._by_shape(self._factors(_source(update)), [heads, value_size], [heads, 1])
        value, recalled = present(self._made_by(error, "Sub").inputs)
        recalling_key = self._summed_with(recalled, decayed)
        self.require(_source(recalling_key) is _source(key) and self._row_shape(value) == [heads, value_size])
        output = self._read_by(self._read_by(self.state.updated, "Mul"), "ReduceSum")
        query = self._summed_with(output, self.state.updated)
        self.require(self.steps.first.spec(log_decay).size == self.steps.first.tokens * heads)
        shapes = {
            "query": (query, [heads, key_size]),
            "key": (key, [heads, key_size]),
            "value": (value, [heads, value_size]),
            "log_decay": (log_decay, [heads]),
            "beta": (beta, [heads]),
        }

        def operands(op: Builder) -> Mapping[str, ir.Value]:
            return {name: to_rows(op, source, row, FLOAT, self.steps) for name, (source, row) in shapes.items()}

        inputs = [source for source, _ in shapes.values()]
        return self._layer("the gated delta rule", self.state.shape, inputs, operands, output)

    def mamba2(self) -> Recurrence:
        heads, value_size, key_size = self.state.shape
        column = [heads, value_size, 1]
        trace = self.steps.first
        exponent = self._factors(self._log_decay())
        step, rate = sorted(exponent, key=self.steps.origin, reverse=True)
        self.require(self.steps.origin(rate) == Origin.CONSTANT and trace.shape(rate) == self.state.shape)
        rates = trace.array(rate)
        self.require(self._row_shape(step) == column)
        if (rates != rates[:, :1, :1]).any() or _varies_along(step, -2, self.steps):
            raise Refusal(self.state.updater, "has a decay for each channel, but the op has one for each head.")
        scaled_key, value = self._by_shape(self._factors(self._written()), list(self.state.shape), column)
        own_step, key = self._by_shape(self._factors(scaled_key), column, [heads, 1, key_size])
        matrices = self._read_by(self.state.updated, "Reshape")
        output = self._read_by(matrices, "MatMul")
        query = operand(producer_of(output), 1)
        self.require(trace.shape(matrices) == (trace.tokens * heads, value_size, key_size))
        self.require(trace.shape(query) == (trace.tokens * heads, key_size, 1))

        def operands(op: Builder) -> Mapping[str, ir.Value]:
            def rows(source: ir.Value, size: int) -> ir.Value:
                return to_rows(op, source, [heads, size], FLOAT, self.steps)

            return {
                "query": rows(query, key_size),
                "key": rows(key, key_size),
                "value": op("Mul", rows(value, value_size), rows(own_step, value_size)),
                "log_decay": op("Mul", op("Gather", rows(step, value_size), 0, axis=2), rates[:, 0, 0].astype("f4")),
            }

        inputs = [query, key, value, step, own_step]
        return self._layer("Mamba-2", (heads, key_size, value_size), inputs, operands, output)

    def require(self, holds: bool) -> None:
        if not holds:
            reason = f"updates '{self.state.past.name}' in a way that is neither the gated delta rule nor Mamba-2."
            raise Refusal(self.state.updater, reason)

    def _layer(
        self, rule: str, slot_shape: tuple[int, ...], inputs: Sequence[ir.Value], operands: Operands, output: ir.Value
    ) -> Recurrence:
        attributes = {"scale": 1.0, "l2_norm": 0}
        report = RecurrenceReport(name_of(self.state.updater), f"one token of {rule}", LINEAR, slot_shape, attributes)
        return Recurrence(report, inputs, operands, output, FLOAT)

    def _log_decay(self) -> ir.Value:
        decay = self._other_input(self.state.updater, self.state.past)
        heads, rows, columns = self.state.shape
        self.require(self._row_shape(decay) in ([heads, 1, 1], [heads, rows, columns]))
        return operand(self._made_by(_source(decay), "Exp"), 0)

    def _written(self) -> ir.Value:
        """Return what is added to the decayed state."""
        return self._other_input(producer_of(self.state.updated), self.state.updater.outputs[0])

    def _summed_with(self, total: ir.Value, matrices: ir.Value) -> ir.Value:
        """Return `x`, where `total` is the sum of `matrices * x` over the rows."""
        reduction = self._made_by(total, "ReduceSum")
        axes = optional(reduction, 1)
        self.require(axes is not None and self.steps.first.array(axes).tolist() in ([2], [-2]))
        vector = self._other_input(self._made_by(operand(reduction, 0), "Mul"), matrices)
        self.require(self._row_shape(vector) == [*self.state.shape[:2], 1])
        return vector

    def _factors(self, product: ir.Value) -> list[ir.Value]:
        return present(self._made_by(product, "Mul").inputs)

    def _by_shape(self, values: Sequence[ir.Value], *row_shapes: list[int]) -> Sequence[ir.Value]:
        """Return two values in the order in which they have these shapes."""
        ordered = values if self._row_shape(values[0]) == row_shapes[0] else values[::-1]
        self.require(tuple(map(self._row_shape, ordered)) == row_shapes)
        return ordered

    def _row_shape(self, value: ir.Value) -> list[int]:
        """Return the value's shape after the batch, or an empty one if it does not start with the batch."""
        if any(trace.shape(value)[:1] != (trace.tokens,) for trace in self.steps.near):
            return []
        return list(self.steps.first.shape(value)[1:])

    def _made_by(self, value: ir.Value, op_type: str) -> ir.Node:
        value = _uncast(value)
        self.require(kind(value.producer()) == op_type)
        return producer_of(value)

    def _read_by(self, value: ir.Value, op_type: str) -> ir.Value:
        """Return the result of the one node of this type that reads the value, or a cast of it."""
        copies = [value]
        found = []
        for copy in copies:
            copies += [node.outputs[0] for node in readers(copy) if kind(node) == "Cast"]
            found += [node.outputs[0] for node in readers(copy) if kind(node) == op_type]
        self.require(len(found) == 1)
        return found[0]

    def _other_input(self, node: ir.Node, known: ir.Value) -> ir.Value:
        others = [value for value in present(node.inputs) if _uncast(value) is not known]
        self.require(len(others) == 1)
        return others[0]


def _uncast(value: ir.Value) -> ir.Value:
    while kind(value.producer()) == "Cast":
        value = operand(producer_of(value), 0)
    return value


def _source(value: ir.Value) -> ir.Value:
    """Return the value before any casts and reshapes."""
    while kind(value.producer()) in (*RESHAPES, "Cast"):
        value = operand(producer_of(value), 0)
    return value


def _varies_along(value: ir.Value, axis: int, steps: Steps) -> bool:
    """Return whether the value's elements may differ along an axis, which is counted from the end."""
    shape = steps.first.shape(value)
    if len(shape) < -axis or shape[axis] == 1:
        return False
    if steps.origin(value) == Origin.CONSTANT:
        array = steps.first.array(value)
        return bool((array != array.take([0], axis)).any())
    node = producer_of(value)
    if kind(node) == "Unsqueeze" and steps.first.shape(operand(node, 0)) == shape[:-1]:
        return _varies_along(operand(node, 0), axis + 1, steps)
    if kind(node) == "Expand":
        return _varies_along(operand(node, 0), axis, steps)
    return kind(node) not in ELEMENTWISE or any(_varies_along(item, axis, steps) for item in present(node.inputs))
