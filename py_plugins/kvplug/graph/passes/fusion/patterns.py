"""Matching nodes with `match`, and standing in for what was matched."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from kvplug.graph.nodes import attribute, constant_of, kind, present, replace

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Op:
    """A value by how it is made, as in `case Op("Mul", [x, Op(content=2)])`. A constant factor or term comes last."""

    __match_args__ = ("kind", "inputs")
    value: ir.Value

    @property
    def kind(self) -> str:
        return kind(self.value.producer())

    @property
    def inputs(self) -> list[Op]:
        inputs = [*map(Op, present(node.inputs))] if (node := self.value.producer()) else []
        return sorted(inputs, key=lambda each: each.is_constant) if self.kind in ("Add", "Mul") else inputs

    @property
    def is_constant(self) -> bool:
        """An upcast weight is too: the session folds its Cast. An input's initializer is only its default."""
        if self.kind == "Cast":
            return self.inputs[0].is_constant
        return self.value.is_initializer() and not self.value.is_graph_input()

    @property
    def content(self) -> Any:
        """Of a small constant, as a number or a list."""
        if self.kind == "Cast" and self.is_float:
            return self.inputs[0].content
        tensor = None if self.value.is_graph_input() else constant_of(self.value)
        is_small = tensor is not None and tensor.size <= 8 and not isinstance(tensor, ir.ExternalTensor)
        return tensor.numpy().tolist() if tensor is not None and is_small else None

    @property
    def is_float(self) -> bool:
        return self.value.dtype == ir.DataType.FLOAT

    @property
    def shape(self) -> list[int | str | None]:
        """Empty if it is not known."""
        if self.kind == "Cast" and self.value.shape is None:
            return self.inputs[0].shape
        return [size if isinstance(size, int) else size.value for size in self.value.shape or ()]

    @property
    def is_on_last_axis(self) -> bool:
        return self.attribute("axis", 0) in (-1, len(self.shape) - 1)

    @property
    def unshaped(self) -> Op:
        """The same elements in the same order, before any reshaping."""
        return self.inputs[0].unshaped if self.kind in RESHAPES else self

    def attribute(self, name: str, default: Any = None) -> Any:
        node = self.value.producer()
        found = attribute(node, name, default) if node else default
        return list(found) if isinstance(found, tuple) else found


def each(graph: ir.Graph, *kinds: str) -> Iterator[tuple[ir.Node, Op]]:
    """The nodes of these kinds with their first outputs, in order."""
    return ((node, Op(node.outputs[0])) for node in list(graph) if kind(node) in kinds)


def stand_in(old: Op, new: ir.Value) -> None:
    new.type, new.shape = old.value.type, ir.Shape(old.shape) if old.shape else None
    replace(old.value, new)
