"""The Python checks and the native ones refuse the same input in the same words, and write nothing."""

import numpy as np
import pytest

from kvplug import KvplugError
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, INT8
from kvplug.testing.backends import OnCpu, reference
from kvplug.testing.inputs import (
    attention_inputs,
    ints,
    merge_inputs,
    mla_decode_inputs,
    mla_prefill_inputs,
    write_inputs,
)
from kvplug.testing.recurrent_cases import CONV, LINEAR, conv_inputs, linear_inputs
from support.backends import bits
from support.guarded import guarded

WRITE, ATTEND, MERGE = "ReshapeAndCache", "XQAAttention", "MergeAttention"
PREFILL, DECODE = "MLAPrefill", "MLADecode"
GOOD = {
    WRITE: write_inputs,
    ATTEND: lambda: attention_inputs([20, 5], [1, 5]),
    PREFILL: lambda: mla_prefill_inputs([20, 5], [1, 5]),
    DECODE: lambda: mla_decode_inputs([20, 5], [1, 5]),
    MERGE: merge_inputs,
    CONV: lambda: conv_inputs(counts=[1, 3], padding=1) | slots([0, 1], [0, -1, -1, 1, -1]),
    LINEAR: lambda: linear_inputs(counts=[1, 3], padding=1) | slots([0, 1], [0, -1, -1, 1, -1]),
}


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def caches(*shape, dtype=np.float32):
    return {"key_cache": zeros(*shape, dtype=dtype), "value_cache": zeros(*shape, dtype=dtype)}


def slots(initial, mapping):
    return {"initial_state_slots": ints(initial), "state_slot_mapping": ints(mapping)}


INT8_CACHES = caches(4, 16, 2, 32, dtype=INT8)
PACKED = {"q_strides": [128, 32, 1], "num_heads": 4}
LATENT = {"latent_size": 32, "scale": 0.2}
FP8_OPERANDS = {name: GOOD[PREFILL]()[name].astype(FLOAT8) for name in ("q", "k_nope", "v")}

# The op, the inputs that replace good ones (None removes one), the attributes, and what the message says.
CASES = [
    (WRITE, {"slot_mapping": ints([0, 1, 2, 3, 12])}, {}, "slot_mapping[4] is 12, but the cache has 12 slots"),
    (WRITE, {"slot_mapping": ints([3, -1, -1, 0, 3])}, {}, "slot_mapping holds slot 3 twice"),
    (WRITE, {"slot_mapping": ints([0, 1])}, {}, "slot_mapping has shape [2], but must be [tokens] with tokens = 5"),
    (WRITE, {"slot_mapping": np.arange(5)}, {}, "slot_mapping is int64, but must be int32"),
    (WRITE, {"value": zeros(5, 2, 41)}, {}, "with value_size = 41, as in value"),
    (WRITE, {"value": zeros(5, 2, 40, dtype=FLOAT16)}, {}, "value is float16, but must have the type of key, float32"),
    (WRITE, {"value_cache": zeros(3, 4, 2, 40, dtype=INT8)}, {}, "value_cache is int8, but must have the type of"),
    (WRITE, {"value_cache": zeros(4, 4, 2, 40)}, {}, "with num_blocks = 3, as in key_cache"),
    (WRITE, {"value": None, "value_cache": None}, {}, "value is missing, but has_value is 1"),
    (WRITE, {}, {"has_value": 0}, "value is given, but has_value is 0"),
    (WRITE, {}, {"v_scales": [0.5]}, "v_scales holds 0.5, but must be 1: value_cache is float32"),
    (
        WRITE,
        {},
        {"v_strides": [80, 40, 1], "v_offset": 1},
        "value has 400 elements, but v_strides and v_offset reach 401",
    ),
    (WRITE, {}, {"k_strides": [2**31 - 1, 2**31 - 1, 1]}, "reach 10737418259"),
    (WRITE, {}, {"k_strides": [48, 24, 2]}, "k_strides ends in 2, but must end in 1"),
    (WRITE, {}, {"k_strides": [48, 1]}, "k_strides has 2 values, but needs 3"),
    (WRITE, {}, {"k_strides": [-48, 24, 1]}, "k_strides holds -48, but must be from 0 to 2147483647"),
    (WRITE, {}, {"k_offset": 4}, "k_offset needs k_strides"),
    (ATTEND, {"query": zeros(6, 128)}, {}, "query has shape [6, 128], but must be [tokens, num_heads, key_size]"),
    (ATTEND, {"query": zeros(6, 9, 32)}, {}, "query has 9 heads, which is not a multiple of key_cache's 2 KV heads"),
    (ATTEND, {"query": zeros(6, 4, 1025)}, {}, "with key_size from 1 to 1024"),
    (ATTEND, {"query": zeros(6, 4, 32, dtype=np.float64)}, {}, "query is float64, but must be float32 or float16 or"),
    (ATTEND, {"query": zeros(6, 4, 32, dtype=BFLOAT16)}, {}, "key_cache is float32, but under a bfloat16 query"),
    (ATTEND, caches(4, 0, 2, 32), {}, "with block_size from 1 to"),
    (ATTEND, caches(4, 16, 0, 32), {}, "with kv_heads from 1 to"),
    (ATTEND, {"cu_seqlens_q": ints([0, 6])}, {}, "must be [batch+1] with batch = 2, as in block_table"),
    (ATTEND, {"cu_seqlens_q": ints([1, 1, 6])}, {}, "cu_seqlens_q[0] is 1, but must be 0"),
    (ATTEND, {"cu_seqlens_q": ints([0, 4, 3])}, {}, "cu_seqlens_q[2] is 3, but must be from 4"),
    (ATTEND, {"cu_seqlens_q": ints([0, 2, 7])}, {}, "cu_seqlens_q[2] is 7, but must be from 2"),
    (ATTEND, {"seq_lens": ints([49, 5])}, {}, "seq_lens[0] is 49, but must be from 0 to 48"),
    (ATTEND, {"seq_lens": ints([20, -1])}, {"causal": 0}, "seq_lens[1] is -1"),
    (ATTEND, {"seq_lens": ints([20, 4])}, {}, "seq_lens[1] is 4, but must count the 5 tokens"),
    (ATTEND, {"block_table": ints([[0, 4], [1, 9]])}, {}, "block_table[0, 1] is 4, but the cache has 4 blocks"),
    (ATTEND, {"block_table": ints([[-1, 0], [1, 9]])}, {"window": 5}, "block_table[0, 0] is -1"),
    (ATTEND, {"tree_mask": zeros(6, 0, dtype=np.int32)}, {}, "with words from 1 to"),
    (ATTEND, {"tree_mask": zeros(6, 1, dtype=np.int32)}, {"causal": 0}, "causal is 0, so there can be no tree_mask"),
    (ATTEND, {}, {"causal": 0, "window": 3}, "causal is 0, so there can be no window"),
    (ATTEND, {}, {"causal": 2}, "causal holds 2, but must be from 0 to 1"),
    (ATTEND, {}, {"window": -1}, "window holds -1"),
    (ATTEND, {}, {"window": 2**31}, "window holds 2147483648"),
    (ATTEND, {}, {"window": 4.0}, "must be of type int"),
    (ATTEND, {}, {"softcap": -1.0}, "softcap holds -1"),
    (ATTEND, {}, {"scale": float("nan")}, "scale holds nan"),
    (ATTEND, {}, {"scale": "large"}, "must be of type float"),
    (ATTEND, {}, {"sinks": [1.0]}, "sinks has 1 values, but needs 4 (num_heads)"),
    (ATTEND, INT8_CACHES, {"k_scales": [1.0] * 3}, "k_scales has 3 values, but needs 1 or 2 (kv_heads)"),
    (ATTEND, INT8_CACHES, {"k_scales": [1.0, 0.0]}, "k_scales holds 0, but must be positive"),
    (ATTEND, INT8_CACHES, {"k_scales": [float("inf")]}, "k_scales holds inf"),
    (ATTEND, INT8_CACHES, {"k_scales": 0.5}, "must be of type floats"),
    (ATTEND, {}, {"num_heads": 8}, "with num_heads = 8, as in attribute num_heads"),
    (ATTEND, {}, {"q_strides": [128, 32, 1]}, "q_strides needs num_heads"),
    (ATTEND, {"query": zeros(6, 127)}, PACKED, "query has 762 elements, but q_strides and q_offset reach 768"),
    (PREFILL, {"q": zeros(6, 6, 48)}, {}, "q has 6 heads, which is not a multiple of k_nope's 4 KV heads"),
    (
        PREFILL,
        {"q": zeros(6, 4, 32)},
        {},
        "have 32 values, but must have k_nope's 32 and then a rotary part of 1 to 64",
    ),
    (PREFILL, {"q": zeros(6, 4, 97)}, {}, "q's heads have 97 values"),
    (PREFILL, {"v": zeros(24, 4, 32)}, {}, "with keys = 25, as in k_nope"),
    (PREFILL, {"v": zeros(25, 4, 32, dtype=FLOAT8)}, {}, "v is float8_e4m3fn, but must have the type of q, float32"),
    (PREFILL, FP8_OPERANDS, {}, "under a float8_e4m3fn q it must be int8 or float8_e4m3fn."),
    (PREFILL, {"latent_cache": zeros(4, 16, 2, 64)}, {}, "but must be [num_blocks, block_size, 1, row_size]."),
    (PREFILL, {"cu_seqlens_k": ints([2, 20, 25])}, {}, "cu_seqlens_k[0] is 2, but must be 0"),
    (PREFILL, {"cu_seqlens_k": ints([0, 20, 26])}, {}, "from 20 (the bound before it) to 25 (the step's keys)"),
    (PREFILL, {"cu_seqlens_q": ints([0, 1, 7])}, {}, "from 1 (the bound before it) to 6 (the step's tokens)"),
    (PREFILL, {"block_table": ints([[0], [1]])}, {}, "gives sequence 0 20 keys, but block_table holds 16"),
    (PREFILL, {"cache_offsets": ints([-1, 0])}, {}, "cache_offsets[0] is -1, but must be from 0 to 28: the sequence"),
    (PREFILL, {"cache_offsets": ints([0, 2**31 - 1])}, {}, "cache_offsets[1] is 2147483647, but must be from 0 to 43"),
    (PREFILL, {"cache_offsets": ints([13, 0])}, {}, "block_table[0, 2] is -1, but the cache has 4 blocks"),
    (PREFILL, {}, {"causal": 0, "window": 3}, "causal is 0, so there can be no window."),
    (PREFILL, {}, {"q_scale": 2.0}, "q_scale holds 2, but must be 1: q is float32"),
    (DECODE, {}, {"scale": 0.2}, "attribute latent_size is missing, but the op needs it"),
    (DECODE, {}, {"latent_size": 32}, "attribute scale is missing, but the op needs it"),
    (DECODE, {}, LATENT | {"latent_size": 0}, "latent_size holds 0, but must be from 1 to 1024"),
    (DECODE, {}, LATENT | {"latent_size": 41}, "latent_size is 41, but a row of latent_cache has 40 values"),
    (DECODE, {}, LATENT | {"cache_scale": 0.0}, "cache_scale holds 0, but must be positive"),
    (DECODE, {"q": zeros(6, 4, 32)}, LATENT, "with key_size = 32, as in q"),
    (DECODE, {"q": zeros(6, 4, 40, dtype=FLOAT8)}, LATENT, "q is float8_e4m3fn, but must be float32 or"),
    (DECODE, {"seq_lens": ints([33, 5])}, LATENT, "block_table[0, 2] is -1"),
    (DECODE, {"tree_mask": zeros(6, 1, dtype=np.int32)}, LATENT | {"causal": 0}, "there can be no tree_mask"),
    (MERGE, {"output_b": zeros(5, 3, 20)}, {}, "with value_size = 21, as in output_a"),
    (MERGE, {"lse_a": zeros(5, 3, dtype=FLOAT16)}, {}, "lse_a is float16, but must be float32"),
    (CONV, {"weight": zeros(24, 1, dtype=FLOAT16)}, {}, "with kernel_size from 2 to"),
    (CONV, {"weight": zeros(24, 4)}, {}, "weight is float32, but must have the type of input, float16"),
    (CONV, {"bias": zeros(23, dtype=FLOAT16)}, {}, "with channels = 24, as in input"),
    (CONV, {"state": zeros(4, 3, 24, dtype=FLOAT16)}, {}, "state is float16, but must be float32"),
    (CONV, {"state": zeros(4, 4097, 24)}, {}, "with history from 1 to 4096"),
    (CONV, {}, {"dilation": 2}, "state holds 3 inputs in a slot, but a kernel of 4 with a dilation of 2 needs 6"),
    (CONV, {}, {"dilation": 0}, "dilation holds 0"),
    (LINEAR, dict.fromkeys(("query", "key"), zeros(5, 3, 32, dtype=FLOAT16)), {}, "not a multiple of key's 3 heads"),
    (LINEAR, {"state": zeros(4, 2, 24, 32)}, {}, "with key_size = 32, as in query"),
    (LINEAR, {"log_decay": zeros(5, 2, dtype=FLOAT16)}, {}, "log_decay is float16, but must be float32"),
    (LINEAR, {"beta": zeros(5, 1)}, {}, "with value_heads = 2, as in value"),
]
# The pool has 4 slots. In each step, the first sequence's write would be valid alone.
CASES += [
    (op, changes, {}, words)
    for op in (CONV, LINEAR)
    for changes, words in [
        (slots([0, 1], [0, -1, -1, 4, -1]), "state_slot_mapping[3] is 4, but the pool has 4 slots"),
        (slots([0, 4], [0, -1, -1, 1, -1]), "initial_state_slots[1] is 4, but the pool has 4 slots"),
        (slots([0, 1], [2, -1, -1, 2, -1]), "state_slot_mapping holds slot 2 twice"),
        (slots([0, 1], [0, 1, -1, 1, -1]), "state_slot_mapping holds slot 1 twice"),
        (slots([0, 0], [0, -1, -1, 1, -1]), "state_slot_mapping[0] is 0, but sequence 1 reads that slot"),
        (slots([0, 1], [2, -1, 0, 1, -1]), "state_slot_mapping[2] is 0, but sequence 0 reads that slot"),
        (slots([0, 1], [0, -1, -1, 1, 2]), "state_slot_mapping[4] is 2, but must be negative: that row is padding"),
        (slots([0, 1], [0, -1, -1, 1]), "state_slot_mapping has shape [4], but must be [tokens] with tokens = 5"),
        ({"cu_seqlens_q": ints([0, 1, 6])}, "cu_seqlens_q[2] is 6, but must be from 1"),
    ]
]


@pytest.mark.parametrize("backend", [reference, guarded(OnCpu())], ids=["python", "native"])
@pytest.mark.parametrize("op, changes, attributes, words", CASES, ids=[case[-1] for case in CASES])
def test_bad_input_is_refused(backend, op, changes, attributes, words):
    inputs = {name: array for name, array in (GOOD[op]() | changes).items() if array is not None}
    before = {name: array.copy() for name, array in inputs.items()}
    with pytest.raises(KvplugError) as refusal:
        backend(op, inputs, **attributes)
    assert f"{op}: " in str(refusal.value)
    assert words in str(refusal.value)
    for name, array in inputs.items():
        np.testing.assert_array_equal(bits(array), bits(before[name]))


def test_an_unknown_attribute_or_op_is_named():
    with pytest.raises(KvplugError, match="XQAAttention: there is no attribute windw"):
        reference(ATTEND, GOOD[ATTEND](), windw=3)
    with pytest.raises(KvplugError, match="no op Attend"):
        reference("Attend", {})
