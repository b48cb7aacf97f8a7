"""XQAAttention: attention of a step's tokens over the paged cache."""

from collections.abc import Mapping

import numpy as np

from kvplug.dtypes import Array, real_values
from kvplug.errors import KvplugError
from kvplug.ops.indices import check_bounds, check_sequences
from kvplug.ops.placement import placed
from kvplug.ops.schema import (
    ACTIVATION,
    BATCH,
    CACHE,
    INDEX,
    LSE,
    NUM_HEADS,
    PAGES,
    TOKENS,
    Attribute,
    Call,
    Dim,
    Op,
    Tensor,
    cache_scales,
    flag,
    placement,
)

KEY_SIZE = Dim("key_size", minimum=1, maximum=1024)
VALUE_SIZE = Dim("value_size", minimum=1, maximum=1024)


def extra_check(call: Call) -> None:
    heads, kv_heads = call.sizes.get("num_heads"), call.sizes.get("kv_heads")
    if isinstance(heads, int) and isinstance(kv_heads, int) and heads % kv_heads:
        raise KvplugError(
            f"query has {heads} heads, which is not a multiple of key_cache's {kv_heads} KV heads. "
            "The cache must be [num_blocks, block_size, kv_heads, key_size]."
        )
    if not call.attributes["causal"] and (call.attributes["window"] or "tree_mask" in call.inputs):
        raise KvplugError("causal is 0, so there can be no window and no tree_mask.")


def check_indices(call: Call, indices: Mapping[str, Array]) -> None:
    sizes, given = call.known_sizes, call.attributes
    check_bounds(indices["cu_seqlens_q"], sizes["tokens"])
    check_sequences(
        *(indices[name] for name in ("block_table", "seq_lens", "cu_seqlens_q")),
        num_blocks=sizes["num_blocks"],
        block_size=sizes["block_size"],
        causal=given["causal"],
        window=given["window"],
    )


def visibility(count: int, length: int, window: int, tree_mask: Array | None) -> Array:
    """`[count, length]`: which stored rows each of a causal sequence's query tokens sees."""
    past = length - count
    sees = np.tri(count, dtype=bool)
    if tree_mask is not None and count <= 32 * tree_mask.shape[1]:
        j = np.arange(count)
        sees &= (tree_mask[:, j // 32] >> j % 32 & 1).astype(bool)
    visible = np.hstack([np.ones((count, past), bool), sees])
    if window:
        own_position = past + np.tril(sees, -1).sum(axis=1)
        key_position = np.concatenate([np.arange(past), own_position])
        visible &= key_position > own_position[:, None] - window
    return visible


def attend(query: Array, keys: Array, values: Array, scale: float, softcap: float, sinks: Array) -> tuple[Array, Array]:
    """One token's output and lse, from the `[seen, kv_heads, size]` rows that it sees."""
    kv_head = np.arange(len(query)) // (len(query) // keys.shape[1])
    scores = scale * np.einsum("hd,khd->hk", query, keys[:, kv_head])
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    lse = np.logaddexp.reduce(np.column_stack([scores, sinks]), axis=1)
    return np.einsum("hk,khd->hd", np.exp(scores - lse[:, None]), values[:, kv_head]), lse


def reference(
    call: Call,
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_table: Array,
    seq_lens: Array,
    cu_seqlens_q: Array,
    tree_mask: Array | None = None,
) -> list[Array]:
    given = call.attributes
    _, block_size, _, key_size = key_cache.shape
    causal, window = given["causal"], given["window"]
    queries = real_values(placed(query, given["num_heads"], key_size, given["q_strides"], given["q_offset"]))
    tokens, heads, _ = queries.shape
    scale = key_size**-0.5 if given["scale"] is None else given["scale"]
    sinks = np.array(given["sinks"] or [-np.inf] * heads)
    output = np.zeros((tokens, heads, value_cache.shape[3]))
    lse = np.full((tokens, heads), -np.inf)

    for table, length, first, end in zip(block_table, seq_lens, cu_seqlens_q[:-1], cu_seqlens_q[1:], strict=True):
        tree = None if tree_mask is None else tree_mask[first:end]
        visible = visibility(end - first, length, window, tree) if causal else np.ones((end - first, length), bool)
        for token, sees in enumerate(visible, first):
            page, row = divmod(np.flatnonzero(sees), block_size)
            keys = real_values(key_cache[table[page], row], given["k_scales"])
            values = real_values(value_cache[table[page], row], given["v_scales"])
            output[token], lse[token] = attend(queries[token], keys, values, scale, given["softcap"], sinks)
    return [output, lse] if given["return_lse"] else [output]


XQA_ATTENTION = Op(
    "XQAAttention",
    doc=(
        "Attention of the step's tokens over the paged cache, which already holds their keys. `num_heads` is any "
        "multiple of `kv_heads`, and query head `h` uses KV head `h // (num_heads / kv_heads)`. Of a sequence's `n` "
        "query tokens, token `i` is stored at position `seq_len - n + i`, and sees positions up to its own."
    ),
    inputs=(
        Tensor("query", ACTIVATION, (TOKENS, NUM_HEADS, KEY_SIZE), "The step's queries.", strided_by="q"),
        Tensor("key_cache", CACHE, (*PAGES, KEY_SIZE), "The paged keys."),
        Tensor("value_cache", CACHE, (*PAGES, VALUE_SIZE), "The paged values."),
        Tensor("block_table", INDEX, (BATCH, Dim("table_width")), "Each sequence's blocks, in order."),
        Tensor("seq_lens", INDEX, (BATCH,), "Each sequence's length, the step's own tokens included."),
        Tensor("cu_seqlens_q", INDEX, (BATCH + 1,), "The bounds of the sequences' tokens: from 0, non-decreasing."),
        Tensor(
            "tree_mask",
            INDEX,
            (TOKENS, Dim("words", minimum=1)),
            "Bit `j % 32` of word `j // 32` in token `i`'s row: it sees its sequence's `j`-th token of this step. "
            "Its own bit is not implied, bits past `i` are ignored, and everything before the step is seen. "
            "A sequence with more than `32 * words` query tokens is plain causal.",
            optional=True,
        ),
    ),
    outputs=(
        Tensor("output", ACTIVATION, (TOKENS, NUM_HEADS, VALUE_SIZE), "0 for a row that sees no key."),
        Tensor(
            "lse",
            LSE,
            (TOKENS, NUM_HEADS),
            "The natural log of the softmax's denominator, the sink included.",
            present_if="return_lse",
        ),
    ),
    attributes=(
        flag("causal", 1, "0: every query sees all `seq_len` keys. A window or a tree mask is then refused."),
        Attribute("scale", float, "Multiplies `q·k`. Absent: `1 / sqrt(key_size)`."),
        Attribute(
            "window",
            int,
            "Positions that a token sees, its own included. 0: no limit. Under a tree mask a step token's position "
            "is `seq_len - n + depth`, where `depth` counts the bits set below its own index.",
            default=0,
            minimum=0,
        ),
        Attribute(
            "softcap",
            float,
            "A scaled score `s` becomes `softcap * tanh(s / softcap)`. 0: none.",
            default=0.0,
            minimum=0,
        ),
        Attribute(
            "sinks", float, "One more logit in the denominator, neither scaled nor capped.", lengths=(NUM_HEADS,)
        ),
        cache_scales("k_scales", "key_cache"),
        cache_scales("v_scales", "value_cache"),
        flag("return_lse", 0, "1: `lse` is an output."),
        *placement("q", "query"),
        Attribute("num_heads", int, "The query's heads. Needed only with `q_strides`.", minimum=1),
    ),
    reference=reference,
    extra_check=extra_check,
    check_indices=check_indices,
)
