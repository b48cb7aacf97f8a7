"""A view of a graph's values on which Python's `match` statement works.

onnxscript's rewriter is not used, because its fusions (as of 0.7) do not give the graphs that are needed here. Its RMS
norm fusions look through the Cast of a 16-bit weight, and so make a SkipSimplifiedLayerNormalization of mixed types,
which ONNX Runtime does not load. They also miss `x * pow(variance, -0.5)`, and skip a norm whose inner value is a graph
output. The rules for `logit_rows` and for the QKV projection depend on kvplug's ops, and would remain in any case.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from kvplug.graph.toolkit import (
    RESHAPES,
    attribute,
    constant_of,
    kind,
    present,
    producer_of,
    replace_value,
    stored_weight,
)


@dataclass(frozen=True)
class Expr:
    """A value, seen as the expression that computes it: `case Expr("Mul", [x, Expr(content=2)])`."""

    __match_args__ = ("kind", "inputs")
    value: ir.Value

    @property
    def node(self) -> ir.Node:
        return producer_of(self.value)

    @property
    def kind(self) -> str:
        return kind(self.value.producer())

    @property
    def inputs(self) -> list[Expr]:
        """The producer's inputs. Of an Add or a Mul, a constant comes last."""
        inputs = [Expr(value) for value in present(self.node.inputs)] if self.kind else []
        return sorted(inputs, key=lambda each: each.is_constant) if self.kind in ("Add", "Mul") else inputs

    @property
    def is_constant(self) -> bool:
        """Whether it is a weight, or a Cast of one, which the session folds. An input's default value is neither."""
        if self.kind == "Cast":
            return self.inputs[0].is_constant
        return self.value.is_initializer() and not self.value.is_graph_input()

    @property
    def is_weight(self) -> bool:
        """Whether it is constant, or a weight in any stored form, which the session may not fold."""
        return self.is_constant or stored_weight(self.value) is not None

    @property
    def content(self) -> Any:
        """A small constant's content, as a number or a list. It is None for any other value."""
        if self.kind == "Cast" and self.is_float:
            return self.inputs[0].content
        tensor = None if self.value.is_graph_input() else constant_of(self.value)
        if tensor is None or tensor.size > 8 or isinstance(tensor, ir.ExternalTensor):
            return None
        return tensor.numpy().tolist()

    @property
    def is_float(self) -> bool:
        return self.value.dtype == ir.DataType.FLOAT

    @property
    def shape(self) -> list[int | str | None]:
        """The sizes and the names of dynamic axes, or [] if the shape is unknown."""
        if self.kind == "Cast" and self.value.shape is None:
            return self.inputs[0].shape
        return [size if isinstance(size, int) else size.value for size in self.value.shape or ()]

    @property
    def is_on_last_axis(self) -> bool:
        return self.attribute("axis", 0) in (-1, len(self.shape) - 1)

    @property
    def before_reshapes(self) -> Expr:
        """The value that has the same elements in the same order, before any reshaping."""
        return self.inputs[0].before_reshapes if self.kind in RESHAPES else self

    def attribute(self, name: str, default: Any = None) -> Any:
        found = attribute(self.node, name, default)
        return list(found) if isinstance(found, tuple) else found

    def replace_with(self, new: ir.Value) -> None:
        """Give `new` this value's type, shape and readers."""
        new.type = self.value.type
        new.shape = ir.Shape(self.shape) if self.shape else None
        replace_value(self.value, new)


def find(graph: ir.Graph, *kinds: str) -> list[Expr]:
    """Return the first output of each node of these kinds, in order."""
    return [Expr(node.outputs[0]) for node in graph if kind(node) in kinds]
