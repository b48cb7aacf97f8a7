"""GatedLinearAttention: the gated delta rule and Mamba-2, whose state is one matrix for each head."""

import numpy as np

from kvplug.dtypes import FLOAT32, Array, real_values
from kvplug.errors import KvplugError
from kvplug.ops.attention import CU_SEQLENS_Q
from kvplug.ops.recurrent import INITIAL_STATE_SLOTS, STATE_SLOT_MAPPING, check_indices, exact_recurrence
from kvplug.ops.schema import ACTIVATION, NUM_SLOTS, STATE, TOKENS, Attribute, Call, Dim, Op, Tensor, TypeGroup, flag

GATE = TypeGroup("gate", (FLOAT32,))
KEY_HEADS = Dim("key_heads", minimum=1)
VALUE_HEADS = Dim("value_heads", minimum=1)
KEY_SIZE = Dim("key_size", minimum=1, maximum=1024)
VALUE_SIZE = Dim("value_size", minimum=1, maximum=1024)
POOL = (NUM_SLOTS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE)
L2_EPSILON = 1e-6


def extra_check(call: Call) -> None:
    sizes = call.known_sizes
    if "key_heads" in sizes and sizes.get("value_heads", 0) % sizes["key_heads"]:
        raise KvplugError(
            f"value has {sizes['value_heads']} heads, which is not a multiple of key's {sizes['key_heads']} heads."
        )


def reference(
    call: Call,
    query: Array,
    key: Array,
    value: Array,
    log_decay: Array,
    state: Array,
    initial_state_slots: Array,
    state_slot_mapping: Array,
    cu_seqlens_q: Array,
    beta: Array | None = None,
) -> list[Array]:
    scale = key.shape[2] ** -0.5 if call.attributes["scale"] is None else call.attributes["scale"]

    def for_value_heads(row: Array) -> Array:
        row = real_values(row)
        if call.attributes["l2_norm"]:
            row = row / np.sqrt((row**2).sum(axis=1, keepdims=True) + L2_EPSILON)
        return np.repeat(row, value.shape[1] // key.shape[1], axis=0)

    def advance(token: int, matrices: Array) -> tuple[Array, Array]:
        q = for_value_heads(query[token])
        k = for_value_heads(key[token])
        update = real_values(value[token])
        matrices = matrices * np.exp(real_values(log_decay[token]))[:, None, None]
        if beta is not None:
            update = real_values(beta[token])[:, None] * (update - np.einsum("hk,hkv->hv", k, matrices))
        matrices += k[:, :, None] * update[:, None, :]
        return scale * np.einsum("hk,hkv->hv", q, matrices), matrices

    return exact_recurrence(call, advance, state, initial_state_slots, state_slot_mapping, cu_seqlens_q)


GATED_LINEAR_ATTENTION = Op(
    "GatedLinearAttention",
    doc=(
        "Linear attention whose state is a matrix `S` for each value head. For each token, in order: "
        "`S *= exp(log_decay)`; `u = beta * (v - S^T k)`, or without `beta`, `u = v`; `S += k u^T`; and "
        "`output = scale * S^T q`. With `beta` that is the gated delta rule. Without it, it is Mamba-2, for `q = C`, "
        "`k = B`, `v = x * dt`, `log_decay = A * dt` and a `scale` of 1. `value_heads` is any multiple of "
        "`key_heads`, and value head `h` uses key head `h // (value_heads / key_heads)`."
    ),
    inputs=(
        Tensor("query", ACTIVATION, (TOKENS, KEY_HEADS, KEY_SIZE), "The step's queries."),
        Tensor("key", ACTIVATION, (TOKENS, KEY_HEADS, KEY_SIZE), "The step's keys."),
        Tensor("value", ACTIVATION, (TOKENS, VALUE_HEADS, VALUE_SIZE), "The step's values."),
        Tensor("log_decay", GATE, (TOKENS, VALUE_HEADS), "At most 0. It may be -inf."),
        Tensor("state", STATE, POOL, "The pool of states."),
        INITIAL_STATE_SLOTS,
        STATE_SLOT_MAPPING,
        CU_SEQLENS_Q,
        Tensor("beta", GATE, (TOKENS, VALUE_HEADS), "The delta rule's step size, from 0 to 2.", optional=True),
    ),
    outputs=(
        Tensor("output", ACTIVATION, (TOKENS, VALUE_HEADS, VALUE_SIZE), "0 for a padding row."),
        Tensor("state_out", STATE, POOL, "`state`, written.", updates="state"),
    ),
    attributes=(
        Attribute("scale", float, "Multiplies the output. Absent, it is `1 / sqrt(key_size)`."),
        flag("l2_norm", 0, "1: each head `x` of `query` and `key` first becomes `x / sqrt(sum(x^2) + 1e-6)`."),
    ),
    reference=reference,
    extra_check=extra_check,
    check_indices=check_indices,
)
