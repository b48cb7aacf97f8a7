"""MergeAttention: join attention over two disjoint sets of keys."""

import numpy as np

from kvplug.dtypes import Array, real_values
from kvplug.ops.schema import ACTIVATION, LSE, NUM_HEADS, TOKENS, Call, Dim, Op, Tensor

ROWS = (TOKENS, NUM_HEADS)
OUTPUT = (*ROWS, Dim("value_size", minimum=1))


def reference(call: Call, output_a: Array, lse_a: Array, output_b: Array, lse_b: Array) -> list[Array]:
    lse = np.logaddexp(real_values(lse_a), real_values(lse_b))
    output = np.zeros(output_a.shape)
    for side, side_lse in ((output_a, lse_a), (output_b, lse_b)):
        has_keys = side_lse != -np.inf
        output[has_keys] += np.exp(side_lse[has_keys] - lse[has_keys])[:, None] * real_values(side[has_keys])
    return [output, lse]


MERGE_ATTENTION = Op(
    "MergeAttention",
    doc=(
        "Attention over the union of two disjoint sets of keys, from the two partial results. A side whose `lse` is "
        "-inf contributes nothing, whatever its output holds. Sinks belong to one side only."
    ),
    inputs=(
        Tensor("output_a", ACTIVATION, OUTPUT, "Attention over the first set."),
        Tensor("lse_a", LSE, ROWS, "Its `lse`."),
        Tensor("output_b", ACTIVATION, OUTPUT, "Attention over the second set."),
        Tensor("lse_b", LSE, ROWS, "Its `lse`."),
    ),
    outputs=(
        Tensor("output", ACTIVATION, OUTPUT, "Attention over both."),
        Tensor("lse", LSE, ROWS, "Its `lse`."),
    ),
    reference=reference,
)
