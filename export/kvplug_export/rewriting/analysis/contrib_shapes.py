"""Shape inference for the ops that onnx does not know, or cannot infer when the head size is dynamic."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from kvplug.graph.toolkit import (
    FUSED_EXPERTS,
    GQA,
    MATMUL_NBITS,
    MHA,
    QUANTISED_GATHER,
    attribute,
    kind,
    operand,
    optional,
)
from kvplug.graph.toolkit.op_tables import (
    CONVS_WITH_STATE,
    GATED_DELTA_NET,
    LINEAR_ATTENTIONS,
    STATE_INPUT,
    VARLEN_CONV,
)

Shapes = tuple[ir.DataType, list[tuple[int, ...]]]
SpecOf = Callable[[ir.Value], Any]


def _like_input(node: ir.Node, spec: SpecOf, past: int) -> Shapes:
    return spec(operand(node, 0)).dtype, [spec(operand(node, 0)).shape]


def _matmul_nbits(node: ir.Node, spec: SpecOf, past: int) -> Shapes:
    rows = spec(operand(node, 0))
    return rows.dtype, [(*rows.shape[:-1], attribute(node, "N"))]


def _quantised_gather(node: ir.Node, spec: SpecOf, past: int) -> Shapes:
    table, indices, scales = (spec(operand(node, index)) for index in range(3))
    per_byte = 8 // attribute(node, "bits", 4) if table.dtype == ir.DataType.UINT8 else 1
    shape = (*table.shape[:-1], table.shape[-1] * per_byte)
    axis = attribute(node, "gather_axis", 0) % len(shape)
    return scales.dtype, [(*shape[:axis], *indices.shape, *shape[axis + 1 :])]


def _attention(node: ir.Node, spec: SpecOf, past: int) -> Shapes:
    """Return the shapes of the output, and of the present keys and values."""
    query = spec(operand(node, 0))
    heads = attribute(node, "num_heads") or attribute(node, "q_num_heads") or query.shape[1]
    kv_heads = attribute(node, "kv_num_heads") or heads
    if optional(node, 1) is None:
        size = query.shape[-1] // (heads + 2 * kv_heads if len(query.shape) == 3 else 1)
        keys = values = (query.shape[0], kv_heads, query.shape[1], size)
    else:
        shapes = (spec(operand(node, index)).shape for index in (1, 2))
        keys, values = (one if len(one) == 4 else (one[0], kv_heads, one[1], one[2] // kv_heads) for one in shapes)
    output = (*query.shape[:3], values[3]) if len(query.shape) == 4 else (*query.shape[:2], heads * values[3])
    return query.dtype, [output, *((*shape[:2], past + shape[2], shape[3]) for shape in (keys, values))]


def _linear_attention(node: ir.Node, spec: SpecOf, past: int) -> Shapes:
    query = spec(operand(node, 0))
    _, heads, _, size = spec(operand(node, STATE_INPUT[kind(node)])).shape
    return query.dtype, [(*query.shape[:2], max(heads, attribute(node, "q_num_heads")) * size)]


def _gated_delta_net(node: ir.Node, spec: SpecOf, past: int) -> Shapes:
    query = spec(operand(node, 0))
    _, heads, size, _ = spec(operand(node, STATE_INPUT[kind(node)])).shape
    is_packed = optional(node, 1) is None
    return query.dtype, [(*query.shape[: -1 if is_packed else -2], heads, size)]


CONTRIB_SHAPES: dict[str, Callable[[ir.Node, SpecOf, int], Shapes]] = {
    **dict.fromkeys(("Attention", GQA, MHA), _attention),
    **dict.fromkeys((*FUSED_EXPERTS, *CONVS_WITH_STATE, VARLEN_CONV), _like_input),
    **dict.fromkeys(LINEAR_ATTENTIONS, _linear_attention),
    GATED_DELTA_NET: _gated_delta_net,
    MATMUL_NBITS: _matmul_nbits,
    QUANTISED_GATHER: _quantised_gather,
}
