"""ExpertMatMul: a grouped matmul, in which each token is multiplied by the matrices of its own experts alone."""

import numpy as np

from kvplug.dtypes import INT64, Array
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
from kvplug.ops.fused.weight_matmul import INPUTS, OUTPUTS
from kvplug.ops.schema import ACTIVATION, FUSED_DOMAIN, TOKENS, Attribute, Call, Dim, Op, Tensor, TypeGroup

MAX_EXPERTS = 8192  # each has a counter in shared memory
TOP_K = Dim("top_k", minimum=1)
TOKEN_ROWS = Dim("token_rows", minimum=1)


def stack(call: Call) -> Matrix:
    given = call.attributes
    return read_matrix(call, 0, given["num_experts"], given["input_size"], given["output_size"], transposed=False)


def extra_check(call: Call) -> None:
    check_matrix(call, stack(call), call.inputs["input"].dtype)
    top_k = call.known_sizes.get("top_k")
    if top_k and (rows := call.known_sizes.get("token_rows", 1)) not in (1, top_k):
        raise KvplugError(f"input has {rows} rows for each token, but must have 1 or {top_k} (top_k).")


def reference(call: Call, rows: Array, chosen: Array, *parts: Array) -> list[Array]:
    rows = np.broadcast_to(rows.astype(np.float64), (*chosen.shape, rows.shape[2]))
    output = np.full(call.shape(EXPERT_MATMUL.outputs[0]), np.nan)
    for expert, matrix in enumerate(stack(call).values(*parts)):
        output[chosen == expert] = rows[chosen == expert] @ matrix
    return [output]


EXPERT_MATMUL = Op(
    "ExpertMatMul",
    domain=FUSED_DOMAIN,
    doc="Multiplies each token by the chosen matrices of a stack, `[experts, inputs, outputs]`, and reads no others.",
    inputs=(
        Tensor("input", ACTIVATION, (TOKENS, TOKEN_ROWS, INPUTS), "One row for a token, or one for each choice."),
        Tensor("chosen", TypeGroup("choice", (INT64,)), (TOKENS, TOP_K), "An index outside the stack gives NaN."),
        *matrix_tensors(0),
    ),
    outputs=(Tensor("output", ACTIVATION, (TOKENS, TOP_K, OUTPUTS), "The product for each choice."),),
    attributes=(
        Attribute("num_experts", int, "The matrices in the stack.", minimum=1, maximum=MAX_EXPERTS, required=True),
        size_attribute("input_size", "Of each matrix."),
        size_attribute("output_size", "Of each matrix."),
        HAS_ZERO_POINTS,
        *matrix_attributes(0),
    ),
    reference=reference,
    extra_check=extra_check,
)
