"""A quantised matrix of a checkpoint, whatever its format."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
import torch

from kvplug.dtypes import INT8, Array, DType
from kvplug_export.hf.checkpoint.lazy import ALL, LazyTensor, QuantisedLayout, RefusalError
from kvplug_export.hf.checkpoint.schemes.packing import as_array
from kvplug_export.hf.checkpoint.schemes.scheme import REMEDY, ceil_div
from kvplug_export.quantisation.matrix import INT4, QuantisedMatrix

SCALE_BYTES = 2


class QuantisedWeight(LazyTensor):
    """A format's subclass unpacks the numbers. It gives each as a matrix with one row for each output."""

    dtype = torch.float32

    def __init__(self, name: str, shape: tuple[int, int], value_type: DType, block_size: int) -> None:
        """`shape` is `[outputs, inputs]`."""
        self.name = name
        self.shape = shape
        self.outputs, self.inputs = shape
        self._value_type = value_type
        self._block_size = block_size
        self._transposed = True
        row_bytes = self.inputs // (2 if value_type == INT4 else 1) + SCALE_BYTES * ceil_div(self.inputs, block_size)
        self.stored_bytes = self.outputs * row_bytes
        self.groups: LazyTensor | None = None  # the block of each input

    def take_inputs_first(self) -> None:
        """Stand for the `[inputs, outputs]` weight of a Conv1D."""
        self.shape = (self.inputs, self.outputs)
        self._transposed = False

    @abstractmethod
    def values(self, outputs: slice) -> Array:
        """Return the signed integers or 8-bit floats, `[outputs, inputs]`."""

    @abstractmethod
    def scales(self, outputs: slice) -> Array:
        """Return the scales, `[outputs, blocks]`."""

    @abstractmethod
    def zero_points(self, outputs: slice) -> Array | None:
        """Return the signed zero points, `[outputs, blocks]`."""

    @cached_property
    def layout(self) -> QuantisedLayout:
        scales = self.scales(ALL)
        if not np.isfinite(scales).all():
            raise RefusalError(f"the scales of {self.name} are not all finite. Quantise or download the model again.")
        zero_points = self.zero_points(ALL)
        return QuantisedLayout(
            values=self._value_type,
            scales=scales.dtype,
            block_size=self._block_size,
            has_zero_points=zero_points is not None and bool(zero_points.any()),
            has_order=self._order is not None,
            transposed=self._transposed,
        )

    def quantised(self, rows: slice = ALL) -> QuantisedMatrix:
        assert self._transposed or rows == ALL, "a range of inputs may cut through the blocks"
        values = self.values(rows)
        if self._order is not None:
            values = values[:, self._order]
        zero_points = self.zero_points(rows) if self.layout.has_zero_points else None
        return QuantisedMatrix(
            values.astype(self._value_type).T,
            self.scales(rows).copy().T,
            self._block_size,
            None if zero_points is None else zero_points.astype(self._value_type).T,
            self._order,
        )

    def read(self, rows: slice = ALL) -> torch.Tensor:
        if self._transposed:
            return torch.from_numpy(self.quantised(rows).dequantise()).T.contiguous()
        return torch.from_numpy(self.quantised().dequantise())[rows].contiguous()

    @cached_property
    def _order(self) -> Array | None:
        """The inputs, sorted into their blocks. None if they are stored so."""
        if self.groups is None:
            return None
        groups = as_array(self.groups.read()).ravel()
        in_order = np.arange(self.inputs) // self._block_size
        # compressed-tensors leaves -1 where it never ordered them.
        if np.array_equal(groups, in_order) or (groups == -1).all():
            return None
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], in_order):
            raise RefusalError(f"the g_idx of {self.name} does not make groups of {self._block_size} inputs. {REMEDY}")
        return order


def integer_type(bits: int) -> DType:
    return INT4 if bits <= 4 else INT8
