"""How a constant matrix reaches an op in its stored form.

Its parts are flat, and quantised values are bytes, because neither runtime gives an op a tensor of four bits.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kvplug.dtypes import FLOAT8, FLOAT32, INT8, Array, DType
from kvplug.errors import KvplugError
from kvplug.ops.schema import ACTIVATION, Attribute, Call, Dim, Tensor, TypeGroup, flag

INT4: DType = np.dtype(ml_dtypes.int4)
UINT4: DType = np.dtype(ml_dtypes.uint4)
UINT8: DType = np.dtype(np.uint8)
QUANTISED_TYPES = (INT4, UINT4, INT8, UINT8, FLOAT8)

HAS_ZERO_POINTS = flag("has_zero_points", 0, "Whether the matrices have zero points.")
_SCALE = TypeGroup("scale", ACTIVATION.dtypes)


class Matrix(NamedTuple):
    """The form of a call's matrix, or of its stack of them."""

    position: int  # among the op's matrices
    dtype: DType
    experts: int
    inputs: int
    outputs: int
    block_size: int
    transposed: bool
    has_zero_points: bool

    @property
    def is_quantised(self) -> bool:
        return self.dtype in QUANTISED_TYPES

    @property
    def blocks(self) -> int:
        return -(-self.inputs // self.block_size)

    @property
    def names(self) -> list[str]:
        return [tensor.name for tensor in matrix_tensors(self.position)]

    def values(self, weights: Array, scales: Array, zero_points: Array) -> Array:
        """Return the real values, as `[experts, inputs, outputs]` in float64."""
        values = self._unpacked(weights, self.dtype, self.inputs)
        if not self.is_quantised:
            return values
        block = np.arange(self.inputs) // self.block_size
        if self.has_zero_points:
            values = values - self._unpacked(zero_points, self.dtype, self.blocks)[:, block]
        return np.asarray(values * self._unpacked(scales, scales.dtype, self.blocks)[:, block])

    def _unpacked(self, flat: Array, dtype: DType, rows: int) -> Array:
        if dtype in (INT4, UINT4):
            flat = np.stack([flat & 15, flat >> 4 & 15], axis=1).ravel()[: self.experts * rows * self.outputs]
        values = flat.view(dtype).astype(np.float64)
        if self.transposed:
            return values.reshape(self.experts, self.outputs, rows).swapaxes(1, 2)
        return values.reshape(self.experts, rows, self.outputs)


def matrix_tensors(index: int) -> tuple[Tensor, ...]:
    """Return the inputs that hold one of an op's matrices. Only the first matrix is required."""
    parts = [
        ("weights", TypeGroup(f"weight_{index}", (INT8, *ACTIVATION.dtypes)), "Floats, or quantised values' bytes."),
        ("scales", _SCALE, "One for each block of each column. Not read for floats."),
        ("zero_points", TypeGroup("bytes", (INT8,)), "As many, of the values' type. Read if `has_zero_points`."),
    ]
    return tuple(
        Tensor(f"{name}_{index}", group, (Dim(f"{name}_{index}_size", maximum=2**53),), doc, optional=index > 0)
        for name, group, doc in parts
    )


def matrix_attributes(index: int) -> tuple[Attribute, ...]:
    last = len(QUANTISED_TYPES) - 1
    return (
        Attribute(f"type_{index}", int, "For bytes: an index into QUANTISED_TYPES.", minimum=0, maximum=last),
        Attribute(f"block_size_{index}", int, "The inputs that share a scale. By default, all.", minimum=1),
    )


def read_matrix(call: Call, index: int, experts: int, inputs: int, outputs: int, transposed: bool) -> Matrix:
    attributes = call.attributes
    code = attributes[f"type_{index}"]
    dtype = call.inputs[f"weights_{index}"].dtype
    if (dtype == INT8) != (code is not None):
        raise KvplugError(f"weights_{index} is {dtype}, but must be int8 if type_{index} is given, and only then.")
    block_size = min(attributes[f"block_size_{index}"] or inputs, inputs)
    stored = dtype if code is None else QUANTISED_TYPES[code]
    return Matrix(index, stored, experts, inputs, outputs, block_size, transposed, bool(attributes["has_zero_points"]))


def check_matrix(call: Call, matrix: Matrix, activation: DType) -> None:
    """Check that the parts have the sizes of the matrix, and types that go together."""
    weights, scales, zero_points = matrix.names
    if zero_points not in call.inputs:
        raise KvplugError(f"{zero_points} is missing.")
    if not matrix.is_quantised and activation not in (matrix.dtype, FLOAT32):
        raise KvplugError(f"{weights} is {matrix.dtype}, but under {activation} it must be that, or quantised.")
    if matrix.has_zero_points and (not matrix.is_quantised or matrix.dtype == FLOAT8):
        raise KvplugError(f"{weights} is {matrix.dtype}, but only integers have zero points.")

    columns = matrix.experts * matrix.outputs
    per_element = 2 if matrix.dtype in (INT4, UINT4) else 1
    needed = {weights: -(-columns * matrix.inputs // per_element)}
    if matrix.is_quantised:
        needed[scales] = columns * matrix.blocks
    if matrix.has_zero_points:
        needed[zero_points] = -(-columns * matrix.blocks // per_element)
    for name, size in needed.items():
        if (found := call.known_sizes.get(f"{name}_size", size)) != size:
            raise KvplugError(f"{name} has {found} elements, but the matrix needs {size}.")


def size_attribute(name: str, doc: str) -> Attribute:
    return Attribute(name, int, doc, minimum=1, required=True)


def form_attributes(index: int, dtype: DType, block_size: int) -> Mapping[str, Any]:
    """Return the attributes from which `read_matrix` takes this type and block size."""
    if dtype not in QUANTISED_TYPES:
        return {}
    return {f"type_{index}": QUANTISED_TYPES.index(dtype), f"block_size_{index}": block_size}
