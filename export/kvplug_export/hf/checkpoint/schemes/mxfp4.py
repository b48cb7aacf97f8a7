"""MXFP4: 4-bit floats, two to a byte and the first in its low half, with a power of two for each 32 of them.

Twice such a float is an integer from -12 to 12, so with half the scale INT8 holds it exactly.
"""

from functools import cached_property

import numpy as np
import torch

from kvplug.dtypes import BFLOAT16, INT8, Array
from kvplug_export.hf.checkpoint.lazy import ALL, LazyTensor, QuantisedLayout, RefusalError, Tensors
from kvplug_export.hf.checkpoint.schemes.packing import as_array, unpack
from kvplug_export.hf.checkpoint.schemes.scheme import Parts, Scheme
from kvplug_export.io.checkpoint_files import Fields
from kvplug_export.quantisation.matrix import QuantisedMatrix

BLOCK = 32
BYTES = (torch.uint8,)
DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
HALVED_SCALES = np.ldexp(1.0, np.arange(256) - 128).astype(BFLOAT16)
NAN_EXPONENT = 255


class Mxfp4(Scheme):
    """transformers' stacks of experts: `NAME_blocks` [experts, outputs, blocks, 16] and `NAME_scales`."""

    def __init__(self, settings: Fields) -> None:
        pass

    def unpack(self, parts: Parts) -> Tensors:
        stacks: Tensors = {}
        for name in [leaf.removesuffix("_blocks") for leaf in parts.leaves() if leaf.endswith("_blocks")]:
            *grid, _ = parts.sizes(f"{name}_blocks", axes=4)
            blocks = parts.take(f"{name}_blocks", BYTES, *grid, BLOCK // 2)
            exponents = parts.take(f"{name}_scales", BYTES, *grid)
            experts, outputs, count = grid
            shape = (experts, count * BLOCK, outputs)
            stacks[parts.prefix + name] = Mxfp4Weight(parts.prefix + name, blocks, exponents, shape, transposed=False)
        return stacks


class Mxfp4Weight(LazyTensor):
    """A matrix `[outputs, inputs]` if it is `transposed`, and otherwise a stack `[experts, inputs, outputs]`."""

    dtype = torch.float32

    def __init__(
        self, name: str, data: LazyTensor, exponents: LazyTensor, shape: tuple[int, ...], transposed: bool
    ) -> None:
        self._name = name
        self._data = data
        self._exponents = exponents
        self._transposed = transposed
        self.shape = shape
        self.stored_bytes = 2 * (data.stored_bytes + exponents.stored_bytes)

    @cached_property
    def layout(self) -> QuantisedLayout:
        if as_array(self._exponents.read()).max() == NAN_EXPONENT:
            raise RefusalError(f"the scales of {self._name} are not all finite. Quantise or download the model again.")
        return QuantisedLayout(
            INT8, BFLOAT16, BLOCK, has_zero_points=False, has_order=False, transposed=self._transposed
        )

    def quantised(self, rows: slice = ALL) -> QuantisedMatrix:
        data = self._data.read(rows).flatten(1 if self._transposed else 2)
        values: Array = DOUBLED[unpack(as_array(data), 4)]
        exponents = as_array(self._exponents.read(rows)).reshape(*values.shape[:-1], values.shape[-1] // BLOCK)
        return QuantisedMatrix(values.swapaxes(-1, -2), HALVED_SCALES[exponents].swapaxes(-1, -2), BLOCK)

    def read(self, rows: slice = ALL) -> torch.Tensor:
        matrix = torch.from_numpy(self.quantised(rows).dequantise())
        return matrix.T if self._transposed else matrix
