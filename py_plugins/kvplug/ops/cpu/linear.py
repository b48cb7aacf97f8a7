"""The schemas of the products. Each reference takes the session's matrices, in float64, after the call."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from kvplug.dtypes import FLOAT32, INT64, Array
from kvplug.ops.schema import TOKENS, Attribute, Call, Dim, Op, Tensor, TypeGroup

CPU_DOMAIN = "kvplug.cpu"

FLOATS = TypeGroup("activation", (FLOAT32,))
IDS = TypeGroup("index", (INT64,))
INPUTS = Dim("inputs", minimum=1)
OUTPUTS = Dim("outputs", minimum=1)
ANGLES = (TOKENS, Dim("half_size", minimum=1))

ROWS = Tensor("rows", FLOATS, (TOKENS, INPUTS), "What is multiplied.")
NORM_WEIGHT = Tensor("norm_weight", FLOATS, (Dim("norm_size"),), "Of an RMS norm of the rows. Empty for no norm.")
BIAS = Tensor("bias", FLOATS, (Dim("bias_size"),), "Added to each row of the product. Empty for no bias.")
RESIDUAL = Tensor("residual", FLOATS, (TOKENS, OUTPUTS), "Added to the result.", optional=True)
OUTPUT = Tensor("output", FLOATS, (TOKENS, OUTPUTS), "The result.")

COMMON = (
    Attribute("matrices", int, "Their numbers in the session.", minimum=0, lengths=(Dim("count"),), required=True),
    Attribute("outputs", int, "The size of a row of the result.", minimum=1, required=True),
    Attribute(
        "threads", int, "How many the session has. Only speed depends on it.", default=1, minimum=1, maximum=1024
    ),
)
EPSILON = Attribute("epsilon", float, "The norm's.", default=0.0)


class Activation(IntEnum):
    SILU = 0
    TANH_GELU = 1


def _chosen(call: Call, matrices: Sequence[Array]) -> list[Array]:
    return [matrices[index] for index in call.attributes["matrices"]]


def _normed(call: Call, rows: Array, weight: Array) -> Array:
    rows = rows.astype(np.float64)
    if not weight.size:
        return rows
    normed: Array = rows / np.sqrt(np.mean(rows**2, axis=1, keepdims=True) + call.attributes["epsilon"]) * weight
    return normed


def _linear(
    call: Call, matrices: Sequence[Array], rows: Array, norm_weight: Array, bias: Array, residual: Array | float = 0
) -> list[Array]:
    product = _normed(call, rows, norm_weight) @ np.hstack(_chosen(call, matrices))
    return [product + (bias if bias.size else 0) + residual]


def _rotary_linear(call: Call, matrices: Sequence[Array], *inputs: Array) -> list[Array]:
    *others, cos, sin = inputs
    (output,) = _linear(call, matrices, *others)
    size = 2 * cos.shape[1]
    for start in range(0, call.attributes["rotated_heads"] * size, size):
        first, second = np.hsplit(output[:, start : start + size], 2)
        output[:, start : start + size] = np.hstack([first * cos - second * sin, second * cos + first * sin])
    return [output]


def _gated_mlp(
    call: Call, matrices: Sequence[Array], rows: Array, norm_weight: Array, residual: Array | float = 0
) -> list[Array]:
    gate, up, down = _chosen(call, matrices)
    normed = _normed(call, rows, norm_weight)
    x = normed @ gate
    is_silu = call.attributes["activation"] == Activation.SILU
    argument = x / 2 if is_silu else np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    return [(x * (1 + np.tanh(argument)) / 2 * (normed @ up)) @ down + residual]


def _routed_linear(call: Call, matrices: Sequence[Array], rows: Array, experts: Array) -> list[Array]:
    return [np.einsum("ti,tio->to", rows, np.stack(_chosen(call, matrices))[experts])]


def _embedding(call: Call, matrices: Sequence[Array], ids: Array) -> list[Array]:
    return [_chosen(call, matrices)[0].T[ids]]


LINEAR = Op(
    "Linear",
    doc="The rows times several matrices, whose results stand side by side.",
    inputs=(ROWS, NORM_WEIGHT, BIAS, RESIDUAL),
    outputs=(OUTPUT,),
    attributes=(*COMMON, EPSILON),
    reference=_linear,
    domain=CPU_DOMAIN,
)
ROTARY_LINEAR = Op(
    "RotaryLinear",
    doc="Linear, and then the rotate-half rotary embedding of the result's first heads.",
    inputs=(
        ROWS,
        NORM_WEIGHT,
        BIAS,
        Tensor("cos", FLOATS, ANGLES, "Of each token's angles."),
        Tensor("sin", FLOATS, ANGLES, "Likewise."),
    ),
    outputs=(OUTPUT,),
    attributes=(*COMMON, EPSILON, Attribute("rotated_heads", int, "How many.", minimum=1, required=True)),
    reference=_rotary_linear,
    domain=CPU_DOMAIN,
)
GATED_MLP = Op(
    "GatedMLP",
    doc="`(activation(rows @ gate) * (rows @ up)) @ down`, with the matrices in that order.",
    inputs=(ROWS, NORM_WEIGHT, RESIDUAL),
    outputs=(OUTPUT,),
    attributes=(*COMMON, EPSILON, Attribute("activation", int, "An `Activation`.", default=0, minimum=0, maximum=1)),
    reference=_gated_mlp,
    domain=CPU_DOMAIN,
)
ROUTED_LINEAR = Op(
    "RoutedLinear",
    doc="Each row times the matrix of its own expert. The other matrices are not read.",
    inputs=(ROWS, Tensor("experts", IDS, (TOKENS,), "An index into `matrices` for each row.")),
    outputs=(OUTPUT,),
    attributes=COMMON,
    reference=_routed_linear,
    domain=CPU_DOMAIN,
)
EMBEDDING = Op(
    "Embedding",
    doc="Columns of one matrix, as rows. A tied LM head multiplies by the same matrix.",
    inputs=(Tensor("ids", IDS, (TOKENS,), "The columns. A negative one counts from the end."),),
    outputs=(OUTPUT,),
    attributes=COMMON,
    reference=_embedding,
    domain=CPU_DOMAIN,
)
