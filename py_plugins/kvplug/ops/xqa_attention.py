"""XQAAttention: attention of a step's tokens over the paged cache."""

from kvplug.dtypes import Array, real_values
from kvplug.ops.attention import (
    BLOCK_TABLE,
    CAUSAL,
    CU_SEQLENS_Q,
    KEY_SIZE,
    RETURN_LSE,
    SCALE,
    SEQ_LENS,
    TREE_MASK,
    VALUE_SIZE,
    WINDOW,
    check_groups,
    check_masks,
    lse_output,
)
from kvplug.ops.exact import cache_rows, exact_attention, strided_rows
from kvplug.ops.indices import check_paged_step
from kvplug.ops.schema import (
    ACTIVATION,
    CACHE,
    NUM_HEADS,
    PAGES,
    TOKENS,
    Attribute,
    Call,
    Op,
    Tensor,
    cache_scales,
    placement,
)


def extra_check(call: Call) -> None:
    check_groups(call, "query", "key_cache", " The cache must be [num_blocks, block_size, kv_heads, key_size].")
    check_masks(call)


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
    queries = strided_rows(query, given["num_heads"], key_cache.shape[3], given["q_strides"], given["q_offset"])

    def gather(b: int, seen: Array) -> tuple[Array, Array]:
        keys, values = (cache_rows(cache, block_table[b], seen) for cache in (key_cache, value_cache))
        return real_values(keys, given["k_scales"]), real_values(values, given["v_scales"])

    return exact_attention(call, real_values(queries), gather, seq_lens.tolist(), cu_seqlens_q, tree_mask)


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
        BLOCK_TABLE,
        SEQ_LENS,
        CU_SEQLENS_Q,
        TREE_MASK,
    ),
    outputs=(
        Tensor("output", ACTIVATION, (TOKENS, NUM_HEADS, VALUE_SIZE), "0 for a row that sees no key."),
        lse_output("The natural log of the softmax's denominator, the sink included."),
    ),
    attributes=(
        CAUSAL,
        SCALE,
        WINDOW,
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
        RETURN_LSE,
        *placement("q", "query"),
        Attribute("num_heads", int, "The query's heads. Needed only with `q_strides`.", minimum=1),
    ),
    reference=reference,
    extra_check=extra_check,
    check_indices=check_paged_step,
)
