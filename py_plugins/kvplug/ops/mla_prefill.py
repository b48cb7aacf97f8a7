"""MLAPrefill: multi-head latent attention over up-projected keys, for prompts."""

from dataclasses import replace

import numpy as np

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, Array, real_values
from kvplug.errors import KvplugError
from kvplug.ops.attention import (
    BLOCK_TABLE,
    CU_SEQLENS_Q,
    KEY_SIZE,
    LATENT_PAGES,
    RETURN_LSE,
    SCALE,
    VALUE_SIZE,
    WINDOW,
    check_groups,
    check_masks,
    lse_output,
)
from kvplug.ops.exact import cache_rows, exact_attention
from kvplug.ops.indices import check_packed_step
from kvplug.ops.schema import (
    ACTIVATION,
    BATCH,
    CACHE,
    INDEX,
    KV_HEADS,
    NUM_HEADS,
    TOKENS,
    Call,
    Dim,
    Op,
    Tensor,
    TypeGroup,
    flag,
    tensor_scale,
)

OPERAND = replace(ACTIVATION, dtypes=(*ACTIVATION.dtypes, FLOAT8))
RESULT = TypeGroup("result", (BFLOAT16, FLOAT16, FLOAT32))
KEYS = (Dim("keys"), KV_HEADS)


def extra_check(call: Call) -> None:
    check_groups(call, "q", "k_nope")
    key_size, nope_size, row_size = (call.known_sizes.get(name) for name in ("key_size", "nope_size", "row_size"))
    if key_size and nope_size and row_size and not 1 <= key_size - nope_size <= row_size:
        raise KvplugError(
            f"q's heads have {key_size} values, but must have k_nope's {nope_size} and then a rotary part "
            f"of 1 to {row_size}, the size of a row of latent_cache."
        )
    check_masks(call)


def reference(
    call: Call,
    q: Array,
    k_nope: Array,
    v: Array,
    latent_cache: Array,
    block_table: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    cache_offsets: Array | None = None,
) -> list[Array]:
    given = call.attributes
    rotary_keys = latent_cache[..., k_nope.shape[2] - q.shape[2] :]

    def gather(b: int, seen: Array) -> tuple[Array, Array]:
        positions = seen + (0 if cache_offsets is None else cache_offsets[b])
        packed = seen + cu_seqlens_k[b]
        rotary = real_values(cache_rows(rotary_keys, block_table[b], positions), given["cache_scale"])
        keys = np.concatenate([real_values(k_nope[packed], given["k_scale"]), rotary.repeat(v.shape[1], 1)], axis=2)
        return keys, real_values(v[packed], given["v_scale"])

    lengths = np.diff(cu_seqlens_k).tolist()
    return exact_attention(call, real_values(q, given["q_scale"]), gather, lengths, cu_seqlens_q, None)


MLA_PREFILL = Op(
    "MLAPrefill",
    doc=(
        "Multi-head latent attention for prompts. A key is `k_nope` joined with the rotary key, which is the last "
        "`key_size - nope_size` values of the token's row of the cache and is shared by all heads. The joined key is "
        "never built in memory. `num_heads` is any multiple of `kv_heads`. `q`, `k_nope` and `v` may also be fp8."
    ),
    inputs=(
        Tensor("q", OPERAND, (TOKENS, NUM_HEADS, KEY_SIZE), "The step's queries, each with its rotary part last."),
        Tensor("k_nope", OPERAND, (*KEYS, Dim("nope_size", minimum=1)), "Up-projected keys, cached and new alike."),
        Tensor("v", OPERAND, (*KEYS, VALUE_SIZE), "Up-projected values."),
        Tensor(
            "latent_cache",
            CACHE,
            (*LATENT_PAGES, Dim("row_size", minimum=1)),
            "Each token's latent, and then its rotary key.",
        ),
        BLOCK_TABLE,
        CU_SEQLENS_Q,
        Tensor(
            "cu_seqlens_k", INDEX, (BATCH + 1,), "The bounds of the sequences' keys. Keys past the last are padding."
        ),
        Tensor(
            "cache_offsets",
            INDEX,
            (BATCH,),
            "The position in the cache of each sequence's first key, for a context taken chunk by chunk. Absent: 0.",
            optional=True,
        ),
    ),
    outputs=(
        Tensor(
            "output",
            RESULT,
            (TOKENS, NUM_HEADS, VALUE_SIZE),
            "Of `q`'s type, or bfloat16 if that is fp8. 0 for a row that sees no key.",
        ),
        lse_output(),
    ),
    attributes=(
        flag(
            "causal",
            1,
            "With `n` queries and `m` keys, query `i` sees keys up to `m - n + i`: none if that is negative. "
            "0: every query sees all keys, and a window is refused.",
        ),
        SCALE,
        replace(WINDOW, doc="Keys that a token sees, its own included. 0: no limit."),
        tensor_scale("q_scale", "q"),
        tensor_scale("k_scale", "k_nope"),
        tensor_scale("v_scale", "v"),
        tensor_scale("cache_scale", "latent_cache"),
        RETURN_LSE,
    ),
    reference=reference,
    extra_check=extra_check,
    check_indices=check_packed_step,
)
