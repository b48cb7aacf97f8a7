"""One convolution or linear attention, whatever form it was found in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from kvplug.graph.toolkit import Builder

CONV = "CausalConv1d"
LINEAR = "GatedLinearAttention"

# Given the builder, it returns the op's inputs by name, but for the pool and the indices.
Operands = Callable[[Builder], Mapping[str, ir.Value]]


@dataclass(frozen=True)
class RecurrenceReport:
    """What was found, and the op that it became."""

    node: str
    found: str
    op: str
    slot_shape: tuple[int, ...]
    attributes: dict[str, float]


@dataclass(frozen=True)
class Recurrence:
    report: RecurrenceReport
    inputs: Sequence[ir.Value]  # all that `operands` reads of the source graph
    operands: Operands
    output: ir.Value
    dtype: ir.DataType  # of the op's activations

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of the op's output for one token."""
        shape = self.report.slot_shape
        return (shape[1],) if self.report.op == CONV else (shape[0], shape[2])
