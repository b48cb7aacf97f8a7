import numpy as np
import pytest

import kvplug.cuda
from kvplug import KvplugError
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8
from kvplug.testing.backends import OnCpu, reference
from kvplug.testing.inputs import ints, write_inputs
from kvplug.testing.judge import assert_same
from support.backends import bits
from support.device import Foreign, foreign

OP = "ReshapeAndCache"


def stored(backend, values, cache, **attributes):
    inputs = {
        "key": values.reshape(1, 1, -1),
        "key_cache": np.zeros((1, 1, 1, values.size), cache),
        "slot_mapping": ints([0]),
    }
    return backend(OP, inputs, has_value=0, **attributes)[0].reshape(-1)


def test_tokens_land_in_their_slots_and_nothing_else_changes(any_backend):
    inputs = write_inputs(4) | {"slot_mapping": ints([6, -1, 0, -(2**31)])}
    for cache, new in zip(any_backend(OP, inputs), (inputs["key"], inputs["value"]), strict=True):
        expected = np.full_like(cache, 7)
        expected[1, 2], expected[0, 0] = new[0], new[2]
        np.testing.assert_array_equal(cache, expected)


def test_too_few_slots_are_refused_and_padded_ones_write_their_rows_alone(any_backend):
    inputs, slots = write_inputs(8), [4, 0, 9, 2, 7]
    with pytest.raises(KvplugError, match=r"slot_mapping has shape \[5\], but must be \[tokens\] with tokens = 8"):
        any_backend(OP, inputs | {"slot_mapping": ints(slots)})
    assert (inputs["key_cache"] == 7).all()
    assert (inputs["value_cache"] == 7).all()

    caches = any_backend(OP, inputs | {"slot_mapping": ints([*slots, -1, -1, -1])})
    for cache, new in zip(caches, (inputs["key"], inputs["value"]), strict=True):
        rows = cache.reshape(-1, *new.shape[1:])
        np.testing.assert_array_equal(rows[slots], new[:5])
        assert (np.delete(rows, slots, 0) == 7).all()


def test_rows_off_16_byte_bounds_are_copied_exactly(any_backend):
    inputs = write_inputs(4, heads=1, sizes=(46, 46), block_size=16, dtype=BFLOAT16)
    caches = any_backend(OP, inputs | {"slot_mapping": ints([16, 17, 18, 19])})
    for cache, new in zip(caches, (inputs["key"], inputs["value"]), strict=True):
        expected = np.full_like(cache, 7)
        expected[1, :4] = new
        np.testing.assert_array_equal(bits(cache), bits(expected))


def test_interleaved_caches_are_refused_on_the_cpu():
    kv, inputs = np.zeros((4, 2, 16, 2, 64), FLOAT32), write_inputs(sizes=(64, 64))
    with pytest.raises(KvplugError, match=r"key_cache has strides .*, but must be dense"):
        OnCpu()(OP, inputs | {"key_cache": kv[:, 0], "value_cache": kv[:, 1]})
    assert not kv.any()


def test_interleaved_caches_are_refused_from_torch():
    import torch

    import kvplug.torch

    kv, rows = torch.zeros(4, 2, 16, 2, 64), torch.ones(1, 2, 64)
    with pytest.raises(KvplugError, match=r"key_cache has strides .*, but a cache must be contiguous"):
        kvplug.torch.reshape_and_cache(rows, kv[:, 0], torch.tensor([20], dtype=torch.int32), rows, kv[:, 1])
    assert not kv.any()


def test_interleaved_caches_are_refused_on_cuda(cuda):
    on_host = np.zeros((4, 2, 16, 2, 64), FLOAT32)
    kv, half, arrays = Foreign(on_host), on_host[:, 0], foreign(write_inputs(sizes=(64, 64)))
    for name, start in (("key_cache", 0), ("value_cache", on_host.strides[1])):
        arrays[name] = Foreign(half.copy(), strides=half.strides, data=(kv.view.address + start, False))
    with pytest.raises(KvplugError, match=r"key_cache has .* strides .*, but must be dense"):
        kvplug.cuda.reshape_and_cache(**arrays)
    assert not kv.get().any()


def test_int8_rounds_to_even_and_saturates(any_backend):
    values = np.float32([0.25, 0.75, 1.25, -1.25, 63.75, 99, -99, np.inf, -np.inf, np.nan])
    assert stored(any_backend, values, INT8, k_scales=[0.5]).tolist() == [0, 2, 2, -2, 127, 127, -128, 127, -128, 0]


def test_fp8_saturates_and_keeps_nan(any_backend):
    values = np.float32([1, 8.5, 9.5, 300, -1000, np.inf, np.nan])
    expected = np.float32([2, 16, 20, 448, -448, 448, np.nan])
    np.testing.assert_array_equal(stored(any_backend, values, FLOAT8, k_scales=[0.5]).astype(np.float32), expected)


@pytest.mark.parametrize("cache", [FLOAT16, BFLOAT16, FLOAT8, INT8], ids=str)
def test_rounding_at_and_beside_every_tie(kernels, cache):
    # These types keep at most 10 bits of the mantissa, so every tie has its last 12 bits clear.
    ties = np.arange(2**20, dtype=np.uint32) << 12
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    assert_same([stored(kernels, values, cache)], [stored(reference, values, cache)])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("cache", [FLOAT8, INT8], ids=str)
def test_quantising_every_16_bit_value(kernels, dtype, cache):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_same(*([stored(backend, values, cache, k_scales=[0.37])] for backend in (kernels, reference)))


@pytest.mark.parametrize("cache", [FLOAT16, BFLOAT16, FLOAT8, INT8], ids=str)
def test_attention_reads_back_every_stored_value(kernels, cache):
    values = np.arange(256**cache.itemsize, dtype=f"u{cache.itemsize}").view(cache).reshape(1, 1, -1, 256)
    inputs = {
        "query": np.zeros((1, values.shape[2], 1), np.float32),
        "key_cache": np.zeros((1, 1, values.shape[2], 1), cache),
        "value_cache": values,
        "block_table": ints([[0]]),
        "seq_lens": ints([1]),
        "cu_seqlens_q": ints([0, 1]),
    }
    (output,) = kernels("XQAAttention", inputs)
    with np.errstate(invalid="ignore"):
        expected = values[0].astype(np.float32)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(output[finite], expected[finite])
    assert not np.isfinite(output[~finite]).any()


@pytest.mark.parametrize("tokens", [0, 1, 700])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("cache", [None, INT8, FLOAT8], ids=str)
def test_equals_the_reference(backend, tokens, dtype, cache):
    inputs = write_inputs(tokens, sizes=(46, 129), dtype=dtype, cache=cache)
    scales = {"k_scales": [0.02, 0.3], "v_scales": [0.011]} if cache else {}
    expected = reference(OP, inputs, **scales)
    assert_same(backend(OP, inputs, **scales), expected)


def test_keys_and_values_inside_one_packed_buffer(any_backend):
    inputs = write_inputs()
    expected = reference(OP, inputs)
    packed = np.hstack([np.zeros((5, 3), np.float32), np.dstack([inputs["key"], inputs["value"]]).reshape(5, -1)])
    placement = {"k_strides": [131, 64, 1], "v_strides": [131, 64, 1], "k_offset": 3, "v_offset": 27}
    assert_same(any_backend(OP, inputs | {"key": packed, "value": packed}, **placement), expected)


def test_offsets_past_32_bits(kernels):
    cache = np.zeros((2**16 + 2, 256, 1, 256), INT8)  # 4 GiB of address space, of which one block is touched
    last, key = len(cache) - 1, np.arange(-128, 128, dtype=np.float32).reshape(1, 1, 256)
    kernels(OP, {"key": key, "key_cache": cache, "slot_mapping": ints([last * 256])}, has_value=0)
    np.testing.assert_array_equal(cache[last, 0], key[0])
    assert not cache[:2].any()

    step = {"block_table": ints([[last]]), "seq_lens": ints([1]), "cu_seqlens_q": ints([0, 1])}
    (output,) = kernels("XQAAttention", {"query": 0 * key, "key_cache": cache, "value_cache": cache, **step})
    np.testing.assert_array_equal(bits(output), bits(key))
