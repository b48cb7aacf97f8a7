"""WeightRows: rows of an embedding that stays in its stored form."""

import numpy as np

from kvplug.dtypes import INT64, Array
from kvplug.ops.fused.matrices import (
    HAS_ZERO_POINTS,
    Matrix,
    check_matrix,
    matrix_attributes,
    matrix_tensors,
    read_matrix,
    size_attribute,
)
from kvplug.ops.schema import ACTIVATION, FUSED_DOMAIN, TOKENS, Call, Dim, Op, Tensor, TypeGroup


def table(call: Call) -> Matrix:
    """Return the table as a tied LM head sees it."""
    return read_matrix(call, 0, 1, call.attributes["size"], call.attributes["table_rows"], transposed=True)


def extra_check(call: Call) -> None:
    check_matrix(call, table(call), call.inputs["like"].dtype)


def reference(call: Call, indices: Array, like: Array, *parts: Array) -> list[Array]:
    rows = table(call).values(*parts)[0].T
    exists = (-len(rows) <= indices) & (indices < len(rows))
    return [np.where(exists[:, None], rows[np.where(exists, indices, 0)], np.nan)]


WEIGHT_ROWS = Op(
    "WeightRows",
    domain=FUSED_DOMAIN,
    doc="Gathers rows of a table, and dequantises those alone. A WeightMatMul can share the table, as `transposed`.",
    inputs=(
        Tensor("indices", TypeGroup("choice", (INT64,)), (TOKENS,), "As for Gather. One outside the table gives NaN."),
        Tensor("like", ACTIVATION, (Dim("like_size"),), "Only its type is used."),
        *matrix_tensors(0),
    ),
    outputs=(Tensor("output", ACTIVATION, (TOKENS, Dim("size", minimum=1)), "The rows."),),
    attributes=(
        size_attribute("table_rows", "The rows of the table."),
        size_attribute("size", "Of a row."),
        HAS_ZERO_POINTS,
        *matrix_attributes(0),
    ),
    reference=reference,
    extra_check=extra_check,
)
