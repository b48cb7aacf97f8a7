"""Replacing the experts of transformers' exporter with the stacked form of an export.

There, a TopK sorts the tokens' choices by expert, each expert multiplies its own range of the sorted rows, and a
ScatterND puts the results back in the tokens' order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.metadata import FIRST_MATMUL
from kvplug.graph.toolkit import (
    RESHAPES,
    Builder,
    Refusal,
    attribute,
    constant_of,
    kind,
    operand,
    optional,
    present,
    producer_of,
    readers,
)
from kvplug_export.rewriting.analysis import Origin, Steps, Trace
from kvplug_export.rewriting.expansions import stacked_experts

OTHER_FORM = "sorts tokens by expert, but what follows is not each expert's products on its own tokens."


def stack(op: Builder, sort: ir.Node, steps: Steps) -> list[ir.Node]:
    """Replace the experts, if this TopK sorts the tokens for some, and return the nodes that took their place."""
    chosen = operand(sort, 0)
    while kind(chosen.producer()) in RESHAPES:
        chosen = operand(producer_of(chosen), 0)
    if attribute(sort, "largest", 1) or kind(chosen.producer()) != "TopK" or chosen.index() != 1:
        return []
    columns = [node.outputs[0] for node in readers(sort.outputs[1]) if kind(node) == "Unsqueeze"]
    scatters = [node for column in columns for node in readers(column) if kind(node) == "ScatterND"]
    if len(scatters) != 1 or attribute(scatters[0], "reduction", "none") != "none":
        raise Refusal(sort, OTHER_FORM)
    scatter = scatters[0]
    inside = _between(producer_of(operand(sort, 0)), scatter)

    def results() -> list[ir.Value]:
        experts = _Experts(op, sort, chosen, inside, steps)
        stacked = experts.stacked(operand(scatter, 2))
        experts.check(operand(scatter, 1))
        picked = stacked_experts.pick(op, stacked, op("Reshape", chosen, [-1, steps.first.shape(chosen)[-1]]))
        return [op("Reshape", picked, [-1, steps.first.shape(stacked)[-1]])]

    added = op.substitute(scatter, results)
    for node in reversed(list(op.graph)):
        if node in inside and not any(value.uses() for value in node.outputs):
            op.graph.remove(node, safe=True)
    return added


def _between(first: ir.Node, last: ir.Node) -> set[ir.Node]:
    """Return `first` and the nodes after it that come before `last`."""
    found = {first}
    assert first.graph is not None
    for node in first.graph:
        if node is last:
            break
        if not found.isdisjoint(node.predecessors()):
            found.add(node)
    return found


@dataclass
class _Experts:
    """Builds `[experts, tokens, size]` for the values that have a row for each sorted choice."""

    op: Builder
    sort: ir.Node
    chosen: ir.Value
    inside: set[ir.Node]
    steps: Steps
    # The indices that were taken to be each row's token, each row's expert, and each expert's rows.
    _tokens: list[ir.Value] = field(default_factory=list)
    _owners: list[ir.Value] = field(default_factory=list)
    _ranges: list[list[ir.Value]] = field(default_factory=list)
    _stacked: dict[ir.Value, ir.Value] = field(default_factory=dict)

    def stacked(self, value: ir.Value) -> ir.Value:
        if value not in self._stacked:
            node = value.producer()
            if node is None or node not in self.inside:
                self._require(constant_of(value) is not None and len(self.steps.first.shape(value)) < 2)
                return value
            self._stacked.update(zip(node.outputs, self._stack(node), strict=True))
        return self._stacked[value]

    def check(self, targets: ir.Value) -> None:
        """Check the indices by passing choices through their nodes. `targets` are where the rows are put back."""
        self._require(len({len(ranges) for ranges in self._ranges}) == 1)
        count = len(self._ranges[0])
        trace = self.steps.trace(count + 1, 0)
        shape = trace.shape(self.chosen)
        # The experts are chosen unequally often.
        choices = np.resize(np.random.default_rng(0).permutation(count), shape)
        known = {self.chosen: choices}
        order = self._array(targets, trace, known).ravel()
        self._require(np.array_equal(np.sort(order), np.arange(choices.size)))
        owners = choices.ravel()[order]
        self._require(bool((np.diff(owners) >= 0).all()))
        expected = dict.fromkeys(self._tokens, order // shape[-1]) | dict.fromkeys(self._owners, owners)
        for ranges in self._ranges:
            expected |= {rows: np.flatnonzero(owners == expert) for expert, rows in enumerate(ranges)}
        for indices, wanted in expected.items():
            self._require(np.array_equal(self._array(indices, trace, known).ravel(), wanted))

    def _stack(self, node: ir.Node) -> Sequence[ir.Value]:
        first = operand(node, 0)
        if kind(node) in ("Gather", "GatherND") and first.producer() not in self.inside:
            self._require(len(self.steps.first.shape(first)) == 2 and not attribute(node, "axis"))
            if self.steps.origin(first) == Origin.TOKENS:
                self._tokens.append(operand(node, 1))
                return [first]
            self._owners.append(operand(node, 1))
            return [self.op.constant(self.steps.first.array(first)[:, None])]
        if kind(node) == "Concat" and attribute(node, "axis") == 0:
            return [self._grouped_matmul(present(node.inputs))]
        inputs = [value and self.stacked(value) for value in node.inputs]
        attributes = dict(node.attributes)
        if kind(node) == "Split":
            self._require(attribute(node, "axis") in (1, -1))
            attributes["axis"] = ir.AttrInt64("axis", -1)
        elif kind(node) == "Slice":
            axes = optional(node, 3)
            self._require(axes is not None and self.steps.first.array(axes).tolist() in ([1], [-1]))
            inputs[3] = self.op.constant([-1])
        else:
            self._require(kind(node) in stacked_experts.STACKABLE)
        return self.op.many(kind(node), len(node.outputs), *inputs, **attributes)

    def _grouped_matmul(self, products: Sequence[ir.Value]) -> ir.Value:
        """Stack `Concat(rows[range] @ matrix for each expert)`."""
        matmuls = [self._made_by(product, "MatMul") for product in products]
        gathers = [self._made_by(operand(node, 0), "Gather") for node in matmuls]
        rows = operand(gathers[0], 0)
        self._require(all(node.inputs[0] is rows and not attribute(node, "axis") for node in gathers))
        self._ranges.append([operand(node, 1) for node in gathers])
        stacked = self.stacked(rows)
        result = self.op("MatMul", stacked, self._weights([operand(node, 1) for node in matmuls]))
        is_first = len(self.steps.first.shape(stacked)) == 2
        return stacked_experts.mark(result, FIRST_MATMUL) if is_first else result

    def _weights(self, matrices: Sequence[ir.Value]) -> ir.Value:
        """Return the stack that these matrices are the parts of. The exporter's optimiser may have split it."""
        tensors = [tensor for matrix in matrices if (tensor := constant_of(matrix)) is not None]
        if len(tensors) == len(matrices):
            return self.op.initializer(stacked_experts.Stack(tensors, tensors[0].shape.numpy()))
        parts = [operand(self._made_by(matrix, "Squeeze"), 0) for matrix in matrices]
        split = self._made_by(parts[0], "Split")
        self._require(parts == list(split.outputs) and not attribute(split, "axis"))
        weights = operand(split, 0)
        if constant_of(weights) is not None:
            return weights
        transpose = self._made_by(weights, "Transpose")
        stored = constant_of(operand(transpose, 0))
        if stored is None or list(attribute(transpose, "perm")) != [0, 2, 1]:
            raise Refusal(self.sort, OTHER_FORM)
        shape = ir.Shape(self.steps.first.shape(weights))
        transposed = ir.LazyTensor(lambda: ir.tensor(stored.numpy().swapaxes(1, 2).copy()), stored.dtype, shape)
        return self.op.initializer(transposed)

    def _array(self, value: ir.Value, trace: Trace, known: dict[ir.Value, Array]) -> Array:
        if value not in known:
            node = value.producer()
            if node is None or node not in self.inside:
                self._require(trace.spec(value).origin < Origin.TOKENS)
                return trace.array(value)
            given = {item: self._array(item, trace, known) for item in present(node.inputs)}
            known.update(zip(node.outputs, trace.run(node, given), strict=False))
        return known[value]

    def _made_by(self, value: ir.Value, op_type: str) -> ir.Node:
        self._require(kind(value.producer()) == op_type)
        return producer_of(value)

    def _require(self, holds: bool) -> None:
        if not holds:
            raise Refusal(self.sort, OTHER_FORM)
