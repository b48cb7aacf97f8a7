"""The forms in which a graph stores a weight, and the nodes that bring it to the type of the activations.

    floats       data > [Cast] > [Transpose]
    quantised    DequantizeLinear(data, scales > [Cast], [zero points]) > [Transpose]

A matrix is `[inputs, outputs]`, and a stack of experts `[experts, inputs, outputs]`. An embedding is
`[tokens, size]`, so a tied LM head takes it through the Transpose. Its Gather comes after these nodes, since TensorRT
lets nothing but a DequantizeLinear read a quantised constant.
"""

from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from kvplug.graph.toolkit.builder import Builder
from kvplug.graph.toolkit.nodes import attribute, kind, optional
from kvplug.graph.toolkit.op_tables import FLOAT_MATMULS
from kvplug.graph.toolkit.values import FLOAT


@dataclass(frozen=True)
class Weight:
    """A constant operand. `data`, `scales` and `zero_points` are initializers."""

    data: ir.Value
    dtype: ir.DataType  # that its reader sees
    scales: ir.Value | None = None
    zero_points: ir.Value | None = None
    axis: int = 0  # of `data`, along which the scales change
    block_size: int = 0  # values along `axis` that share a scale. With 0, a whole slice of the other axes does.
    transposed: bool = False  # whether its reader sees a matrix with the two axes of `data` swapped

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that its reader sees."""
        stored = tuple(tensor_of(self.data).shape.numpy())
        return stored[::-1] if self.transposed else stored

    @property
    def parts(self) -> list[ir.Value]:
        return [part for part in (self.data, self.scales, self.zero_points) if part is not None]

    @property
    def nbytes(self) -> int:
        return sum(tensor_of(part).nbytes for part in self.parts)


def tensor_of(initializer: ir.Value) -> ir.TensorProtocol:
    assert initializer.const_value is not None
    return initializer.const_value


def stored_weight(value: ir.Value | None) -> Weight | None:
    """Return the weight that a value is made from, or None if it is not in one of the stored forms."""
    if value is None:
        return None
    node = value.producer()
    if node is None:
        return Weight(value, tensor_of(value).dtype) if _is_constant(value) else None
    if kind(node) == "DequantizeLinear":
        return _dequantised(node)
    if kind(node) not in ("Cast", "Transpose") or (source := stored_weight(optional(node, 0))) is None:
        return None
    if kind(node) == "Cast":
        is_widened = source.dtype.is_floating_point() and attribute(node, "to") == FLOAT
        return replace(source, dtype=FLOAT) if is_widened else None
    swaps_two_axes = len(source.shape) == 2 and tuple(attribute(node, "perm", (1, 0))) == (1, 0)
    return replace(source, transposed=not source.transposed) if swaps_two_axes else None


def matmul_weight(node: ir.Node) -> Weight | None:
    """Return the matrix, or the stack of them, by which a MatMul or a plain Gemm multiplies its first input."""
    is_plain = (attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0)) == (1, 1, 0)
    if kind(node) not in FLOAT_MATMULS or not is_plain:
        return None
    weight = stored_weight(optional(node, 1))
    if weight is None or len(weight.shape) < 2 or not weight.dtype.is_floating_point():
        return None
    return replace(weight, transposed=weight.transposed != bool(attribute(node, "transB")))


def read_weight(op: Builder, weight: Weight) -> ir.Value:
    """Add the nodes that `stored_weight` takes for this weight."""
    result = _widened(op, weight, weight.data, weight.scales, weight.zero_points, weight.axis)
    result.shape = ir.Shape(tensor_of(weight.data).shape.numpy())
    if weight.transposed:
        result = op("Transpose", result, perm=[1, 0])
        result.type = ir.TensorType(weight.dtype)
        result.shape = ir.Shape(weight.shape)
    return result


def read_rows(op: Builder, table: Weight, indices: ir.Value) -> ir.Value:
    """Add the nodes that gather rows of an embedding, and widen those alone. Its blocks must run along the rows."""
    assert not table.transposed and (table.scales is None or (table.block_size and table.axis == 1))
    data, scales, zero_points = (
        None if part is None else op("Gather", part, indices) for part in (table.data, table.scales, table.zero_points)
    )
    assert data is not None
    return _widened(op, table, data, scales, zero_points, axis=-1)


def _widened(
    op: Builder, weight: Weight, data: ir.Value, scales: ir.Value | None, zero_points: ir.Value | None, axis: int
) -> ir.Value:
    if weight.scales is None or scales is None:
        return op.cast(data, weight.dtype, tensor_of(weight.data).dtype)
    # Widening the scales, and not the result, keeps each product of a value and its scale exact.
    scales = op.cast(scales, weight.dtype, tensor_of(weight.scales).dtype)
    inputs = [data, scales] if zero_points is None else [data, scales, zero_points]
    blocks: dict[str, Any] = {"block_size": weight.block_size} if weight.block_size else {}
    result = op("DequantizeLinear", *inputs, axis=axis, **blocks)
    result.type = ir.TensorType(weight.dtype)
    return result


def _dequantised(node: ir.Node) -> Weight | None:
    data, zero_points = optional(node, 0), optional(node, 2)
    scales = stored_weight(optional(node, 1))
    if data is None or scales is None or scales.scales is not None or scales.transposed:
        return None
    if not _is_constant(data) or not (zero_points is None or _is_constant(zero_points)):
        return None
    if attribute(node, "output_dtype", 0) not in (0, scales.dtype):
        return None
    axis = attribute(node, "axis", 1) % max(len(tensor_of(data).shape), 1)
    return Weight(data, scales.dtype, scales.data, zero_points, axis, attribute(node, "block_size", 0))


def _is_constant(value: ir.Value) -> bool:
    """An initializer that is also an input is only a default."""
    return value.is_initializer() and not value.is_graph_input()
