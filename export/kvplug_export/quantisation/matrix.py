"""A quantised matrix in memory, as the quantiser makes one and as a quantised checkpoint holds one."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from kvplug.dtypes import Array

INT4 = np.dtype(ml_dtypes.int4)


@dataclass(frozen=True)
class QuantisedMatrix:
    """The operands of a DequantizeLinear whose result is `[inputs, outputs]`, or a stack of those.

    `values` are int4 (ml_dtypes' type, a byte each), int8 or fp8. `scales` and `zero_points` have one row for each
    block of inputs, and the last block may be short. A scale for each column is one block of all the inputs.
    """

    values: Array
    scales: Array  # float16, bfloat16 or float32
    block_size: int
    zero_points: Array | None = None  # of the values' type
    # With GPTQ's activation order the rows are sorted into their blocks, and row i multiplies input order[i].
    order: Array | None = None

    def dequantise(self) -> Array:
        """Return the float32 matrix, with its rows in the order of the inputs."""
        blocks = np.arange(self.values.shape[-2]) // self.block_size
        matrix = self.values.astype(np.float32)
        if self.zero_points is not None:
            matrix -= self.zero_points.astype(np.float32)[..., blocks, :]
        matrix *= self.scales.astype(np.float32)[..., blocks, :]
        return matrix if self.order is None else matrix[..., np.argsort(self.order), :]
