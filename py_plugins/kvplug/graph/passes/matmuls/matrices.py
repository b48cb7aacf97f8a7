"""Describing a stored weight to the packer, as strided views of its initializers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx_ir import DataType

from kvplug.graph.toolkit import FLOAT, HALF_TYPES, Weight, attribute, optional, stored_weight, tensor_of

FLOATS = (FLOAT, *HALF_TYPES)
INTEGERS = (DataType.INT4, DataType.UINT4, DataType.INT8, DataType.UINT8)
INT8_ARITHMETIC = 4  # MatMulNBits' accuracy_level


@dataclass(frozen=True)
class Part:
    """Element (row, column) is at `offset + row * strides[0] + column * strides[1]`, counted in `dtype`."""

    initializer: ir.Value
    dtype: DataType
    strides: tuple[int, int]
    offset: int = 0

    def transposed(self) -> "Part":
        return replace(self, strides=self.strides[::-1])


@dataclass(frozen=True)
class Matrix:
    """`values` is `[inputs, outputs]`. `scales` and `zero_points` have a row for each block of inputs."""

    inputs: int
    outputs: int
    values: Part
    scales: Part | None = None
    zero_points: Part | None = None
    block_size: int = 1
    zero_point: int = 0  # if there are no `zero_points`
    is_exact: bool = False  # whether the graph forbids rounding the activations

    @property
    def may_round_activations(self) -> bool:
        return self.values.dtype in INTEGERS and not self.is_exact


def matrices_of(weight: Weight | None, rank: int) -> list[Matrix]:
    """Return a float32 operand's matrix, or at rank 3 its stack of them. Return none if the packer cannot take it."""
    if weight is None or weight.dtype != FLOAT or len(weight.shape) != rank or not all(weight.shape):
        return []
    *stack, inputs, outputs = weight.shape
    data = tensor_of(weight.data)
    kinds = FLOATS if weight.scales is None else (*INTEGERS, DataType.FLOAT8E4M3FN)
    if data.dtype not in kinds:
        return []
    views = [(weight.data, _dense_strides(data.shape.numpy()))]
    block_size = inputs
    if weight.scales is not None:
        if (strides := _scale_strides(weight, weight.scales)) is None:
            return []
        views += [(part, strides) for part in weight.parts[1:]]
        if weight.axis == (1 if weight.transposed else rank - 2) and strides[weight.axis]:
            block_size = min(weight.block_size or 1, inputs)
        elif weight.block_size:
            return []
    matrices = []
    for index in range(math.prod(stack)):
        parts = [Part(value, tensor_of(value).dtype, (each[-2], each[-1]), index * each[0]) for value, each in views]
        values, scales, zero_points, *_ = (
            *(part.transposed() if weight.transposed else part for part in parts),
            None,
            None,
        )
        assert values is not None
        matrices.append(Matrix(inputs, outputs, values, scales, zero_points, block_size))
    return matrices


def _dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _scale_strides(weight: Weight, initializer: ir.Value) -> list[int] | None:
    """Return the strides of the scales and zero points along the data's axes, or None if they do not fit the data."""
    data, scales = tensor_of(weight.data), tensor_of(initializer)
    sizes = data.shape.numpy()
    if scales.dtype not in FLOATS or weight.block_size < 0:
        return None
    if weight.zero_points is not None:
        zero_points = tensor_of(weight.zero_points)
        if zero_points.shape != scales.shape or zero_points.dtype != data.dtype or data.dtype not in INTEGERS:
            return None
    if weight.block_size:
        blocks = tuple(
            -(-size // weight.block_size) if axis == weight.axis else size for axis, size in enumerate(sizes)
        )
        return _dense_strides(blocks) if scales.shape.numpy() == blocks else None
    if scales.size == 1:
        return [0] * len(sizes)
    is_along_axis = scales.shape.numpy() == (sizes[weight.axis],)
    return [int(axis == weight.axis) for axis in range(len(sizes))] if is_along_axis else None


def nbits_matrix(node: ir.Node) -> Matrix | None:
    """Return the matrix of a float32 MatMulNBits of 4 or 8 bits. Each of its inputs has a row for each output."""
    inputs, outputs, block_size = (attribute(node, name, 0) for name in ("K", "N", "block_size"))
    bits = attribute(node, "bits", 4)
    data, scales, zero_points = (stored_weight(optional(node, index)) for index in (1, 2, 3))
    is_plain = optional(node, 4) is None and not attribute(node, "weight_prepacked")
    if data is None or scales is None or scales.dtype != FLOAT or not is_plain:
        return None
    if bits not in (4, 8) or min(inputs, outputs, block_size) < 1 or (optional(node, 3) and zero_points is None):
        return None
    blocks = -(-inputs // block_size)
    dtype = DataType.UINT4 if bits == 4 else DataType.UINT8

    def view(weight: Weight, kinds: tuple[DataType, ...], length: int) -> Part | None:
        tensor = tensor_of(weight.data)
        is_packed = tensor.dtype == DataType.UINT8
        per_element = 8 // bits if is_packed else 1
        row = -(-length // per_element)
        if tensor.dtype not in kinds or tensor.size != outputs * row or weight.transposed or weight.scales is not None:
            return None
        return Part(weight.data, dtype if is_packed else tensor.dtype, (1, row * per_element))

    values = view(data, (DataType.UINT8,), blocks * block_size)
    factors = view(scales, FLOATS, blocks)
    offsets = view(zero_points, (DataType.UINT8,), blocks) if zero_points else None
    if values is None or factors is None or (zero_points and offsets is None):
        return None
    is_exact = attribute(node, "accuracy_level", 0) != INT8_ARITHMETIC
    return Matrix(inputs, outputs, values, factors, offsets, block_size, 2 ** (bits - 1), is_exact)
