"""MLADecode: multi-head latent attention straight from the compressed cache."""

from kvplug.dtypes import Array, real_values
from kvplug.errors import KvplugError
from kvplug.ops.attention import (
    BLOCK_TABLE,
    CAUSAL,
    CU_SEQLENS_Q,
    KEY_SIZE,
    LATENT_PAGES,
    MAX_HEAD_SIZE,
    RETURN_LSE,
    SEQ_LENS,
    TREE_MASK,
    WINDOW,
    check_masks,
    lse_output,
)
from kvplug.ops.exact import cache_rows, exact_attention
from kvplug.ops.indices import check_paged_step
from kvplug.ops.schema import ACTIVATION, CACHE, NUM_HEADS, TOKENS, Attribute, Call, Dim, Op, Tensor, tensor_scale


def extra_check(call: Call) -> None:
    latent_size = call.attributes["latent_size"]
    if (key_size := call.known_sizes.get("key_size")) and latent_size > key_size:
        raise KvplugError(f"attribute latent_size is {latent_size}, but a row of latent_cache has {key_size} values.")
    check_masks(call)


def reference(
    call: Call,
    q: Array,
    latent_cache: Array,
    block_table: Array,
    seq_lens: Array,
    cu_seqlens_q: Array,
    tree_mask: Array | None = None,
) -> list[Array]:
    def gather(b: int, seen: Array) -> tuple[Array, Array]:
        rows = real_values(cache_rows(latent_cache, block_table[b], seen), call.attributes["cache_scale"])
        return rows, rows[..., : call.attributes["latent_size"]]

    return exact_attention(call, real_values(q), gather, seq_lens.tolist(), cu_seqlens_q, tree_mask)


MLA_DECODE = Op(
    "MLADecode",
    doc=(
        "Multi-head latent attention in its absorbed form. A row of the cache is the key of every head, and its first "
        "`latent_size` values are the value. Otherwise it is XQAAttention with one KV head."
    ),
    inputs=(
        Tensor(
            "q",
            ACTIVATION,
            (TOKENS, NUM_HEADS, KEY_SIZE),
            "Each query times its head's key up-projection, and then its rotary part.",
        ),
        Tensor("latent_cache", CACHE, (*LATENT_PAGES, KEY_SIZE), "Each token's latent, and then its rotary key."),
        BLOCK_TABLE,
        SEQ_LENS,
        CU_SEQLENS_Q,
        TREE_MASK,
    ),
    outputs=(
        Tensor("output", ACTIVATION, (TOKENS, NUM_HEADS, Dim("latent_size")), "0 for a row that sees no key."),
        lse_output(),
    ),
    attributes=(
        Attribute("latent_size", int, "The latent's share of a row.", minimum=1, maximum=MAX_HEAD_SIZE, required=True),
        Attribute(
            "scale",
            float,
            "Multiplies `q·k`. It follows from the model's head size, which is not `key_size`.",
            required=True,
        ),
        CAUSAL,
        WINDOW,
        tensor_scale("cache_scale", "latent_cache"),
        RETURN_LSE,
    ),
    reference=reference,
    extra_check=extra_check,
    check_indices=check_paged_step,
)
