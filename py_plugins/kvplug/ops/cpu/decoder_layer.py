"""The schemas of a decoder layer and of a model's last one. As one node, a layer wakes the thread pool only once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvplug.dtypes import INT64, Array
from kvplug.ops.attention import BLOCK_TABLE, CAUSAL, CU_SEQLENS_Q, SEQ_LENS, TREE_MASK
from kvplug.ops.checks import check_arrays
from kvplug.ops.cpu import linear
from kvplug.ops.reshape_and_cache import RESHAPE_AND_CACHE, SLOT_MAPPING
from kvplug.ops.schema import Attribute, Call, Dim, Op, Tensor, TypeGroup
from kvplug.ops.xqa_attention import XQA_ATTENTION

# Those of XQAAttention's attributes that a layer has too.
ATTENTION_ATTRIBUTES = ("scale", "window", "softcap", "sinks", "k_scales", "v_scales")


def _reference(call: Call, matrices: Sequence[Array], *inputs: Array) -> list[Array]:
    rows, norm_weight, bias, cos, sin, keys, values, slots, table, lengths, bounds, mlp_norm_weight, *tree = inputs
    numbers, heads = call.attributes["matrices"], call.attributes["num_heads"]
    kv_heads, size = keys.shape[2:]

    def part(**changes: object) -> Call:
        return replace(call, attributes={**call.attributes, **changes})

    def run(op: Op, *arrays: Array) -> Sequence[Array]:
        shared = {each.name: call.attributes[each.name] for each in op.attributes if each.name in ATTENTION_ATTRIBUTES}
        return op.reference(check_arrays(op, arrays, shared), *arrays)

    qkv_call = part(matrices=numbers[:3], rotated_heads=heads + kv_heads)
    (qkv,) = linear.ROTARY_LINEAR.reference(qkv_call, matrices, rows, norm_weight, bias, cos, sin)
    query, key, value = np.hsplit(qkv.astype(np.float32), [heads * size, (heads + kv_heads) * size])
    key, value = (each.reshape(len(rows), kv_heads, -1) for each in (key, value))
    keys, values = run(RESHAPE_AND_CACHE, key, keys, slots, value, values)

    query = query.reshape(len(rows), heads, size)
    attended = run(XQA_ATTENTION, query, keys, values, table, lengths, bounds, *tree)[0].reshape(len(rows), -1)
    output = attended @ matrices[numbers[3]] + rows
    if numbers[4:]:
        mlp = part(matrices=numbers[4:], epsilon=call.attributes["mlp_epsilon"])
        (output,) = linear.GATED_MLP.reference(mlp, matrices, output, mlp_norm_weight, output)
    return [output, keys, values]


DECODER_LAYER = Op(
    "DecoderLayer",
    doc=(
        "RotaryLinear, ReshapeAndCache, causal XQAAttention, and a Linear whose residual is the rows. With seven "
        "matrices and not four, a GatedMLP follows, whose residual is its own rows."
    ),
    inputs=(
        *linear.ROTARY_LINEAR.inputs,
        *XQA_ATTENTION.inputs[1:3],
        SLOT_MAPPING,
        BLOCK_TABLE,
        SEQ_LENS,
        CU_SEQLENS_Q,
        replace(linear.NORM_WEIGHT, name="mlp_norm_weight", dims=(Dim("mlp_norm_size"),)),
        TREE_MASK,
    ),
    outputs=(
        replace(linear.OUTPUT, dims=linear.ROWS.dims),
        *(replace(cache, present_if="") for cache in RESHAPE_AND_CACHE.outputs),
    ),
    attributes=(
        *linear.GATED_MLP.attributes,
        replace(linear.EPSILON, name="mlp_epsilon"),
        *(attribute for attribute in XQA_ATTENTION.attributes if attribute.name in ATTENTION_ATTRIBUTES),
        replace(CAUSAL, minimum=1, doc="Always."),
        Attribute("num_heads", int, "The query's heads.", minimum=1, required=True),
    ),
    reference=_reference,
    domain=linear.CPU_DOMAIN,
)

REQUIRED = DECODER_LAYER.inputs[:-1]
KEPT = Dim("kept")
LOGIT_ROWS = Tensor("logit_rows", TypeGroup("token", (INT64,)), (KEPT,), "The tokens to keep, as Gather takes them.")


def _last_reference(call: Call, matrices: Sequence[Array], *inputs: Array) -> list[Array]:
    others = list(inputs)
    logit_rows = others.pop(len(REQUIRED))
    output, *caches = _reference(call, matrices, *others)
    return [output[logit_rows], *caches]


LAST_DECODER_LAYER = replace(
    DECODER_LAYER,
    name="LastDecoderLayer",
    doc="DecoderLayer, and a Gather of its result. It skips work whose results the Gather would drop.",
    inputs=(*REQUIRED, LOGIT_ROWS, TREE_MASK),
    outputs=(replace(linear.OUTPUT, dims=(KEPT, linear.INPUTS)), *DECODER_LAYER.outputs[1:]),
    reference=_last_reference,
)
