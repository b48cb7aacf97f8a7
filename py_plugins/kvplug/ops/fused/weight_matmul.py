"""WeightMatMul: a product with constant matrices that stay in their stored form."""

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.ops.fused.matrices import (
    HAS_ZERO_POINTS,
    Matrix,
    check_matrix,
    matrix_attributes,
    matrix_tensors,
    read_matrix,
    size_attribute,
)
from kvplug.ops.schema import ACTIVATION, FUSED_DOMAIN, TOKENS, Attribute, Call, Dim, Op, Tensor, flag

MAX_MATRICES = 3
MAX_TYPES = 2  # among one call's matrices, since each type is another copy of the kernel's loop
INPUTS = Dim("input_size", minimum=1)
OUTPUTS = Dim("output_size", minimum=1)


def matrices(call: Call) -> list[Matrix]:
    given = call.attributes
    later = [given[f"output_size_{index}"] for index in range(1, MAX_MATRICES) if f"weights_{index}" in call.inputs]
    widths = [given["output_size"] - sum(later), *later]
    if min(widths) < 1:
        raise KvplugError(f"the matrices have {widths} columns, but each needs at least one.")
    transposed = bool(given["transposed"])
    return [read_matrix(call, index, 1, given["input_size"], width, transposed) for index, width in enumerate(widths)]


def extra_check(call: Call) -> None:
    found = matrices(call)
    for matrix in found:
        check_matrix(call, matrix, call.inputs["input"].dtype)
    if len(types := {str(matrix.dtype) for matrix in found}) > MAX_TYPES:
        raise KvplugError(f"the matrices are {', '.join(sorted(types))}, but can have at most {MAX_TYPES} types.")


def reference(call: Call, rows: Array, *parts: Array) -> list[Array]:
    columns = [matrix.values(*parts[3 * index : 3 * index + 3])[0] for index, matrix in enumerate(matrices(call))]
    return [rows.astype(np.float64) @ np.hstack(columns)]


WEIGHT_MATMUL = Op(
    "WeightMatMul",
    domain=FUSED_DOMAIN,
    doc="Multiplies rows by up to three matrices, side by side, such as those of Q, K and V.",
    inputs=(
        Tensor("input", ACTIVATION, (TOKENS, INPUTS), "The rows."),
        *(tensor for index in range(MAX_MATRICES) for tensor in matrix_tensors(index)),
    ),
    outputs=(Tensor("output", ACTIVATION, (TOKENS, OUTPUTS), "Each matrix's columns in turn."),),
    attributes=(
        size_attribute("input_size", "Of each matrix."),
        size_attribute("output_size", "Of all the matrices."),
        *(
            Attribute(f"output_size_{index}", int, "Of this matrix. The first has the rest.", default=0, minimum=0)
            for index in range(1, MAX_MATRICES)
        ),
        flag("transposed", 0, "Whether the parts are `[outputs, inputs]` and `[outputs, blocks]`."),
        HAS_ZERO_POINTS,
        *(attribute for index in range(MAX_MATRICES) for attribute in matrix_attributes(index)),
    ),
    reference=reference,
    extra_check=extra_check,
)
