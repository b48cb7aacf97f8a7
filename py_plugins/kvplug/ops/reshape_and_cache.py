"""ReshapeAndCache: write a step's keys and values into the paged cache."""

from collections.abc import Mapping

from kvplug.dtypes import Array, stored_values
from kvplug.ops.exact import strided_rows
from kvplug.ops.indices import check_slots
from kvplug.ops.schema import (
    ACTIVATION,
    CACHE,
    INDEX,
    KV_HEADS,
    PAGES,
    TOKENS,
    Call,
    Dim,
    Op,
    Tensor,
    cache_scales,
    flag,
    placement,
)

KEY_SIZE = Dim("key_size", minimum=1)
VALUE_SIZE = Dim("value_size", minimum=1)
SLOT_MAPPING = Tensor("slot_mapping", INDEX, (TOKENS,), "Negative: the token is skipped. No slot may occur twice.")


def check_indices(call: Call, indices: Mapping[str, Array]) -> None:
    check_slots(indices["slot_mapping"], call.known_sizes["num_blocks"] * call.known_sizes["block_size"])


def reference(
    call: Call,
    key: Array,
    key_cache: Array,
    slot_mapping: Array,
    value: Array | None = None,
    value_cache: Array | None = None,
) -> list[Array]:
    kept = slot_mapping >= 0
    block, row = divmod(slot_mapping[kept], key_cache.shape[1])

    def written(side: str, new: Array, cache: Array) -> Array:
        strides, offset, scales = (call.attributes[f"{side}_{name}"] for name in ("strides", "offset", "scales"))
        new = strided_rows(new, cache.shape[2], cache.shape[3], strides, offset)
        cache = cache.copy()
        cache[block, row] = stored_values(new[kept], cache.dtype, scales)
        return cache

    if value is None or value_cache is None:
        return [written("k", key, key_cache)]
    return [written("k", key, key_cache), written("v", value, value_cache)]


RESHAPE_AND_CACHE = Op(
    "ReshapeAndCache",
    doc=(
        "Writes token `t` to flat row `slot_mapping[t]` (`block * block_size + row`) of the caches, converting to "
        "their type. With the outputs bound to the inputs' buffers it works in place, at a cost that does not depend "
        "on the cache's size. Bound elsewhere, it copies the cache first, and warns once."
    ),
    inputs=(
        Tensor("key", ACTIVATION, (TOKENS, KV_HEADS, KEY_SIZE), "The step's keys.", strided_by="k"),
        Tensor("key_cache", CACHE, (*PAGES, KEY_SIZE), "The paged keys."),
        SLOT_MAPPING,
        Tensor(
            "value",
            ACTIVATION,
            (TOKENS, KV_HEADS, VALUE_SIZE),
            "The step's values.",
            present_if="has_value",
            strided_by="v",
        ),
        Tensor("value_cache", CACHE, (*PAGES, VALUE_SIZE), "The paged values.", present_if="has_value"),
    ),
    outputs=(
        Tensor("key_cache_out", CACHE, (*PAGES, KEY_SIZE), "`key_cache`, written.", updates="key_cache"),
        Tensor(
            "value_cache_out",
            CACHE,
            (*PAGES, VALUE_SIZE),
            "`value_cache`, written.",
            present_if="has_value",
            updates="value_cache",
        ),
    ),
    attributes=(
        flag("has_value", 1, "0: there is no `value`, and one cache is written."),
        cache_scales("k_scales", "key_cache"),
        cache_scales("v_scales", "value_cache"),
        *placement("k", "key"),
        *placement("v", "value"),
    ),
    reference=reference,
    check_indices=check_indices,
)
