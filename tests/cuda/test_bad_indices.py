"""The host cannot see indices on a device. The emulator fails any access that is out of bounds, and any race."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvplug.cuda
from kvplug import KvplugError
from kvplug.cuda.graphs import Graph
from kvplug.dtypes import FLOAT16, FLOAT32
from kvplug.testing.backends import reference
from kvplug.testing.inputs import attention_inputs, ints, mla_decode_inputs, mla_prefill_inputs, write_inputs
from kvplug.testing.judge import assert_same
from support.device import attend, foreign, with_outputs

LOWEST, HIGHEST = -(2**31), 2**31 - 1

# The input, the place and value that spoil it, the tokens that must be NaN, and what the checking mode says.
FAULTS = [
    ("block_table", (0, 3), 10**6, range(1), r"block_table\[0, 3\] is 1000000"),
    ("block_table", (0, 43), LOWEST, range(1), r"block_table\[0, 43\] is -2147483648"),
    ("block_table", (1, 4), -1, range(1, 71), r"block_table\[1, 4\] is -1"),
    ("block_table", (2, 0), 52, range(71, 72), r"block_table\[2, 0\] is 52, but the cache has 52 blocks"),
    ("seq_lens", 0, HIGHEST, range(1), r"seq_lens\[0\] is 2147483647"),
    ("seq_lens", 1, 69, range(1, 71), r"seq_lens\[1\] is 69, but must count the 70 tokens"),
    ("seq_lens", 2, -1, range(71, 72), r"seq_lens\[2\] is -1"),
    ("cu_seqlens_q", 0, 1, range(72), r"cu_seqlens_q\[0\] is 1"),
    ("cu_seqlens_q", 2, 0, range(1, 72), r"cu_seqlens_q\[2\] is 0"),
    ("cu_seqlens_q", 3, 73, range(71, 72), r"cu_seqlens_q\[3\] is 73"),
]


def step(dtype, **shape):
    return attention_inputs([700, 80, 20], [1, 70, 1], heads=(8, 2), sizes=(64, 64), dtype=dtype, **shape)


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("name, at, value, spoilt, words", FAULTS, ids=[f"{f[0]} {f[1]}" for f in FAULTS])
def test_a_bad_index_spoils_its_sequence_alone_or_is_named(cuda, dtype, name, at, value, spoilt, words):
    inputs = step(dtype)
    clean = attend(inputs)
    inputs[name][at] = value
    for got, want in zip(attend(inputs), clean, strict=True):
        assert np.isnan(got[spoilt]).all()
        # Other sequences may be split differently, and so round differently.
        np.testing.assert_allclose(np.delete(got, spoilt, 0), np.delete(want, spoilt, 0), atol=2e-3, equal_nan=False)

    arrays = foreign(with_outputs(inputs))
    with pytest.raises(KvplugError, match=f"^XQAAttention: {words}"):
        kvplug.cuda.xqa_attention(**arrays, check=True)
    assert (arrays["output"].get() == 1).all()


@settings(max_examples=40)
@given(st.data())
def test_any_indices_stay_in_bounds_and_every_row_is_written(cuda, data):
    inputs = step(data.draw(st.sampled_from([FLOAT16, FLOAT32])), tree_words=data.draw(st.sampled_from([0, 3])))
    values = st.sampled_from([LOWEST, -1, 0, 72, 720, 721, HIGHEST - 1, HIGHEST]) | st.integers(0, 80)
    for name in ("seq_lens", "cu_seqlens_q", "block_table"):
        for at in data.draw(st.lists(st.integers(0, inputs[name].size - 1), max_size=3)):
            inputs[name].flat[at] = data.draw(values)
    _, lse = attend(inputs, window=data.draw(st.sampled_from([0, 50, HIGHEST])))
    assert (lse != 1).all()


def mla_step(dtype):
    shape = {"heads": (2, 2), "sizes": (128, 64, 128, 512), "dtype": dtype}
    return mla_prefill_inputs([40, 80, 20], [1, 70, 3], offsets=[5, 37, 0], **shape)


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(
    "name, at, value, spoilt",
    [
        ("block_table", (1, 2), -1, range(1, 71)),
        ("block_table", (1, 7), HIGHEST, range(1, 71)),
        ("cache_offsets", 1, -1, range(1, 71)),
        ("cache_offsets", 1, HIGHEST, range(1, 71)),
        ("cu_seqlens_k", 0, 1, range(1)),
        ("cu_seqlens_k", 2, LOWEST, range(1, 74)),
        ("cu_seqlens_k", 3, 141, range(71, 74)),
    ],
    ids=str,
)
def test_a_bad_index_of_mla_prefill_spoils_its_sequences_alone(cuda, dtype, name, at, value, spoilt):
    inputs = mla_step(dtype)
    (clean,) = cuda("MLAPrefill", inputs)
    inputs[name][at] = value
    (output,) = cuda("MLAPrefill", inputs)
    assert np.isnan(output[spoilt]).all()
    np.testing.assert_allclose(np.delete(output, spoilt, 0), np.delete(clean, spoilt, 0), atol=2e-3, equal_nan=False)


def test_a_bad_block_in_one_split_of_mla_decode_spoils_its_sequence_alone(cuda):
    inputs = mla_decode_inputs([700, 80], heads=16, size=576, dtype=FLOAT16)
    inputs["block_table"][0, 30] = -1
    (output,) = cuda("MLADecode", inputs, latent_size=512, scale=0.1)
    assert np.isnan(output[0]).all()
    assert np.isfinite(output[1]).all()


@settings(max_examples=20)
@given(st.data())
def test_any_indices_of_mla_prefill_stay_in_bounds(cuda, data):
    inputs = mla_step(data.draw(st.sampled_from([FLOAT16, FLOAT32])))
    values = st.sampled_from([LOWEST, -1, 0, 140, 141, HIGHEST - 1, HIGHEST]) | st.integers(0, 140)
    for name in ("cu_seqlens_q", "cu_seqlens_k", "cache_offsets", "block_table"):
        for at in data.draw(st.lists(st.integers(0, inputs[name].size - 1), max_size=2)):
            inputs[name].flat[at] = data.draw(values)
    _, lse = cuda("MLAPrefill", inputs, return_lse=1, window=data.draw(st.sampled_from([0, 50, HIGHEST])))
    assert (lse != 77).all()


def test_a_bad_slot_is_skipped_or_named(cuda, monkeypatch):
    inputs = write_inputs() | {"slot_mapping": ints([3, 12, HIGHEST, LOWEST, 11])}
    arrays = foreign(inputs)
    kvplug.cuda.reshape_and_cache(**arrays)
    expected = reference("ReshapeAndCache", inputs | {"slot_mapping": ints([3, -1, -1, -1, 11])})
    assert_same([arrays["key_cache"].get(), arrays["value_cache"].get()], expected)

    monkeypatch.setenv("KVPLUG_CUDA_CHECK", "1")
    with pytest.raises(KvplugError, match=r"^ReshapeAndCache: slot_mapping\[1\] is 12, but the cache has 12 slots"):
        kvplug.cuda.reshape_and_cache(**arrays)
    with pytest.raises(KvplugError, match="slot_mapping holds slot 3 twice"):
        kvplug.cuda.reshape_and_cache(**foreign(inputs | {"slot_mapping": ints([3, 0, 1, 2, 3])}))


def test_the_checking_mode_passes_good_indices_and_cannot_be_captured(cuda):
    inputs = step(FLOAT16)
    assert_same(attend(inputs, check=True), attend(inputs))
    arrays = foreign(with_outputs(inputs))
    with pytest.raises(KvplugError, match="cannot be captured"):
        Graph(lambda stream: kvplug.cuda.xqa_attention(**arrays, check=True, stream=stream))
