"""SharedCacheLayer: the query's norm, its RoPE and XQAAttention, for a layer that reads another layer's caches."""

from collections.abc import Mapping
from dataclasses import replace

from kvplug.dtypes import Array
from kvplug.ops.fused.attention_layer import ATTENTION_ATTRIBUTES, ATTENTION_LAYER, attended, extra_check, operand_rows
from kvplug.ops.fused.parts import attributes_of
from kvplug.ops.indices import check_paged_step
from kvplug.ops.schema import FUSED_DOMAIN, Call, Op

WRITTEN_INPUTS = ("key", "value", "k_norm", "slot_mapping")
QUERY_ATTRIBUTES = ("num_heads", "q_strides", "q_offset", "q_epsilon", "rotary_size", "interleaved")


def reference(call: Call, *arrays: Array) -> list[Array]:
    inputs = dict(zip(call.inputs, arrays, strict=True))
    query = operand_rows(call, inputs, SHARED_CACHE_LAYER.inputs[0])
    return attended(call, inputs, query, [inputs["key_cache"], inputs["value_cache"]])


def check_indices(call: Call, indices: Mapping[str, Array]) -> None:
    check_paged_step(replace(call, attributes={"causal": 1, **call.attributes}), indices)


SHARED_CACHE_LAYER = Op(
    "SharedCacheLayer",
    domain=FUSED_DOMAIN,
    doc="AttentionLayer without the keys and values. The caches already hold the step's own.",
    inputs=tuple(tensor for tensor in ATTENTION_LAYER.inputs if tensor.name not in WRITTEN_INPUTS),
    outputs=ATTENTION_LAYER.outputs[:1],
    attributes=attributes_of(ATTENTION_LAYER, *ATTENTION_ATTRIBUTES, *QUERY_ATTRIBUTES),
    reference=reference,
    extra_check=extra_check,
    check_indices=check_indices,
)
