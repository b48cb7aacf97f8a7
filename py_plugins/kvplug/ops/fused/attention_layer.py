"""AttentionLayer: the Q/K norms, RoPE, ReshapeAndCache and XQAAttention of one layer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvplug.dtypes import FLOAT32, Array
from kvplug.errors import KvplugError
from kvplug.ops.attention import KEY_SIZE, TREE_MASK, VALUE_SIZE, check_groups
from kvplug.ops.exact import strided_rows
from kvplug.ops.fused.parts import STEP_INPUTS, attributes_of, check_indices, stored_reference
from kvplug.ops.reshape_and_cache import RESHAPE_AND_CACHE
from kvplug.ops.schema import (
    ACTIVATION,
    CACHE,
    FUSED_DOMAIN,
    KV_HEADS,
    NUM_HEADS,
    PAGES,
    TOKENS,
    Attribute,
    Call,
    Dim,
    Op,
    Tensor,
    TypeGroup,
    flag,
    placement,
)
from kvplug.ops.xqa_attention import XQA_ATTENTION

FACTOR = TypeGroup("factor", (FLOAT32,))
ANGLES = (Dim("angle_rows"), Dim("angle_columns"))
# Those that mean what they do in XQAAttention.
ATTENTION_ATTRIBUTES = ("scale", "window", "softcap", "sinks", "k_scales", "v_scales")


def extra_check(call: Call) -> None:
    check_groups(call, "query", "key_cache")
    sizes = call.known_sizes
    needed = {f"{side}_norm_size": "key_size" for side in "qk" if call.attributes.get(f"{side}_epsilon") is not None}
    if rotary_size := call.attributes["rotary_size"]:
        if rotary_size % 2 or rotary_size > sizes.get("key_size", rotary_size):
            raise KvplugError(f"attribute rotary_size is {rotary_size}, but must be even and at most key_size.")
        sizes["rotary_size"] = rotary_size
        needed |= {"angle_rows": "tokens", "angle_columns": "rotary_size"}
    for name, other in needed.items():
        if name in sizes and other in sizes and sizes[name] != sizes[other]:
            raise KvplugError(f"{name} is {sizes[name]}, but must be {other}, {sizes[other]}.")


def rotary_pairs(rotary_size: int, interleaved: int) -> tuple[Array, Array]:
    """Return each rotated column's partner, and the sign of the partner's term."""
    columns = np.arange(rotary_size)
    partners = columns ^ 1 if interleaved else (columns + rotary_size // 2) % rotary_size
    return partners, np.where(columns < partners, -1, 1)


def normed_and_rotated(
    side: str, rows: Array, weight: Array, cos: Array, sin: Array, given: Mapping[str, Any]
) -> Array:
    """Return the queries ("q") or keys ("k") as attention gets them: computed in float64, and rounded once."""
    real = rows.astype(np.float64)
    if (epsilon := given.get(f"{side}_epsilon")) is not None:
        real *= weight / np.sqrt(np.mean(real**2, axis=2, keepdims=True) + epsilon)
    if size := given.get("rotary_size"):
        partners, signs = rotary_pairs(size, given.get("interleaved", 0))
        real[..., :size] = real[..., :size] * cos[:, None] + signs * real[..., partners] * sin[:, None]
    return real.astype(rows.dtype)


def operand_rows(call: Call, inputs: Mapping[str, Array], tensor: Tensor) -> Array:
    """Return the queries, keys or values as attention gets them."""
    given = call.attributes
    side = tensor.strided_by
    _, heads, size = call.shape(tensor)
    dense = strided_rows(inputs[tensor.name], heads, size, given[f"{side}_strides"], given[f"{side}_offset"])
    if side == "v":
        return dense
    return normed_and_rotated(side, dense, inputs[f"{side}_norm"], inputs["cos"], inputs["sin"], given)


def attended(call: Call, inputs: Mapping[str, Array], query: Array, caches: list[Array]) -> list[Array]:
    indices = map(inputs.get, ("block_table", "seq_lens", "cu_seqlens_q", "tree_mask"))
    return stored_reference(XQA_ATTENTION, [query, *caches, *indices], _stored_attributes(call))


def _stored_attributes(call: Call) -> dict[str, Any]:
    return {name: call.attributes[name] for name in ATTENTION_ATTRIBUTES}


def reference(call: Call, *arrays: Array) -> list[Array]:
    inputs = dict(zip(call.inputs, arrays, strict=True))
    query, key, value = (operand_rows(call, inputs, tensor) for tensor in ATTENTION_LAYER.inputs[:3])
    written = [key, inputs["key_cache"], inputs["slot_mapping"], value, inputs["value_cache"]]
    caches = stored_reference(RESHAPE_AND_CACHE, [*written], _stored_attributes(call))
    return [*attended(call, inputs, query, caches), *caches]


# TensorRT's parser carries no gaps among a node's inputs. So a layer without RoPE or a norm gets a placeholder.
ATTENTION_LAYER = Op(
    "AttentionLayer",
    domain=FUSED_DOMAIN,
    doc=(
        "Applies an RMS norm to each head of the queries and keys, rotates them, writes the keys and values to the "
        "caches, and attends causally. `query`, `key` and `value` may be one packed projection."
    ),
    inputs=(
        Tensor("query", ACTIVATION, (TOKENS, NUM_HEADS, KEY_SIZE), "The step's queries.", strided_by="q"),
        Tensor("key", ACTIVATION, (TOKENS, KV_HEADS, KEY_SIZE), "The step's keys.", strided_by="k"),
        Tensor("value", ACTIVATION, (TOKENS, KV_HEADS, VALUE_SIZE), "The step's values.", strided_by="v"),
        Tensor("key_cache", CACHE, (*PAGES, KEY_SIZE), "The paged keys."),
        Tensor("value_cache", CACHE, (*PAGES, VALUE_SIZE), "The paged values."),
        Tensor("cos", FACTOR, ANGLES, "`[tokens, rotary_size]`: the factor of each column's own value."),
        Tensor("sin", FACTOR, ANGLES, "The factor of its partner's, which is negated in the first column of a pair."),
        Tensor("q_norm", FACTOR, (Dim("q_norm_size"),), "`[key_size]`: the weight of the queries' norm."),
        Tensor("k_norm", FACTOR, (Dim("k_norm_size"),), "That of the keys' norm."),
        *STEP_INPUTS,
        TREE_MASK,
    ),
    outputs=(
        XQA_ATTENTION.outputs[0],
        *(
            Tensor(f"{name}_out", CACHE, (*PAGES, size), f"`{name}`, written.", updates=name)
            for name, size in (("key_cache", KEY_SIZE), ("value_cache", VALUE_SIZE))
        ),
    ),
    attributes=(
        *attributes_of(XQA_ATTENTION, *ATTENTION_ATTRIBUTES, "num_heads"),
        *placement("q", "query"),
        *placement("k", "key"),
        *placement("v", "value"),
        Attribute("q_epsilon", float, "Of the queries' norm. Absent: they have none.", minimum=0),
        Attribute("k_epsilon", float, "Of the keys' norm. Absent: they have none.", minimum=0),
        Attribute("rotary_size", int, "How many of a head's first columns are rotated.", default=0, minimum=0),
        flag("interleaved", 0, "1: neighbouring columns are a pair. 0: those `rotary_size / 2` apart."),
    ),
    reference=reference,
    extra_check=extra_check,
    check_indices=check_indices,
)
