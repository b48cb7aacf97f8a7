import numpy as np
import pytest

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32
from kvplug.testing.inputs import mla_prefill_inputs
from kvplug.testing.judge import assert_close
from support.attention import both_cuda_kernels, checker, viewer
from support.backends import bits
from support.guarded import guarded

OP = "MLAPrefill"
# The self-test compiles the CUDA kernels for these anyway.
DEEPSEEK = (128, 64, 128, 512)
check, seen = checker(OP), viewer(OP)


def counting_inputs(lengths, counts, **options):
    """Scores are all 0, and the value of packed key p is one-hot, so that an output row shows what was seen."""
    inputs = mla_prefill_inputs(lengths, counts, heads=(1, 1), sizes=DEEPSEEK, **options)
    inputs["q"][:] = 0
    inputs["v"][:, 0] = np.eye(*inputs["v"][:, 0].shape)
    return inputs


def test_it_equals_torch_on_the_joined_keys(any_backend):
    import torch

    inputs = mla_prefill_inputs([50], offsets=[7], heads=(4, 2), block_size=57)
    rotary = inputs["latent_cache"][inputs["block_table"][0, 0], 7:, :, 48:]
    keys = np.concatenate([inputs["k_nope"], rotary.repeat(2, 1)], axis=2)
    tensors = (torch.from_numpy(tensor).transpose(0, 1) for tensor in (inputs["q"], keys, inputs["v"]))
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)
    assert_close(any_backend(OP, inputs), [expected.transpose(0, 1).numpy()])


@both_cuda_kernels
def test_the_mask_is_aligned_to_the_last_key(any_backend, dtype):
    inputs = counting_inputs([4, 2], [2, 4], dtype=dtype)
    assert seen(any_backend, inputs) == [[0, 1, 2], [0, 1, 2, 3], [], [], [4], [4, 5]]


def test_each_query_has_its_own_window(any_backend):
    inputs = counting_inputs([9], [3], offsets=[14], window=2)
    assert seen(any_backend, inputs, window=2) == [[5, 6], [6, 7], [7, 8]]


def test_the_widest_window_hides_nothing_from_more_queries_than_keys(any_backend):
    assert seen(any_backend, counting_inputs([2], [6]), window=2**31 - 1) == [[], [], [], [], [0], [0, 1]]


@both_cuda_kernels
def test_a_chunk_without_keys_for_a_sequence_writes_it_zeros(any_backend, dtype):
    inputs = counting_inputs([0, 5], [2, 2], dtype=dtype)
    assert seen(guarded(any_backend), inputs, causal=0) == [[], [], *[[0, 1, 2, 3, 4]] * 2]


def test_padding_neither_sees_nor_is_seen(any_backend):
    inputs = counting_inputs([2], [2], padding=2)
    inputs["q"][2:] = inputs["v"][2:] = np.nan
    assert seen(any_backend, inputs, causal=0) == [[0, 1], [0, 1], [], []]


@both_cuda_kernels
def test_lse_is_a_natural_logarithm_that_weighs_a_merge(any_backend, dtype):
    many, one = (counting_inputs([length], [1], dtype=dtype) for length in (64, 1))
    many["v"][:], one["v"][:] = 0, 1
    parts = [part for inputs in (many, one) for part in any_backend(OP, inputs, causal=0, return_lse=1)]
    np.testing.assert_allclose(parts[1], np.log(64), rtol=1e-6)
    output, _ = any_backend("MergeAttention", dict(zip(["output_a", "lse_a", "output_b", "lse_b"], parts, strict=True)))
    np.testing.assert_allclose(output, dtype.type(1 / 65), rtol=1e-5)


@pytest.mark.parametrize("count", [1, 40])
def test_each_scale_applies_to_its_own_tensor(any_backend, count):
    inputs = mla_prefill_inputs([1], [count], heads=(1, 1), sizes=DEEPSEEK, dtype=FLOAT8)
    for name in ("q", "k_nope", "v", "latent_cache"):
        inputs[name][:] = 1
    scales = {"scale": 0.25, "q_scale": 0.5, "k_scale": 2.0, "v_scale": 3.0, "cache_scale": 8.0}
    expected = [np.full((count, 1, 128), 3, BFLOAT16), np.full((count, 1), 0.25 * 0.5 * (128 * 2 + 64 * 8), FLOAT32)]
    assert_close(any_backend(OP, inputs, causal=0, return_lse=1, **scales), expected)


@pytest.mark.parametrize("window", [0, 150])
def test_long_sequences_in_a_mixed_step(backend, window):
    inputs = mla_prefill_inputs([1200, 0, 1100, 9], [1, 0, 35, 0], offsets=[5, 0, 130, 1], heads=(1, 1), window=window)
    check(backend, inputs, window=window)


@pytest.mark.parametrize("padding", [0, 2])
def test_no_sequences(kernels, padding):
    check(kernels, mla_prefill_inputs([], padding=padding))


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("name", ["k_nope", "v", "latent_cache"])
def test_nan_spoils_its_own_sequence_and_no_other(backend, name, count):
    inputs = mla_prefill_inputs([45, 45], [count, count], heads=(1, 1), sizes=DEEPSEEK, dtype=FLOAT16)
    (clean,) = backend(OP, inputs, causal=0)
    inputs[name][inputs["block_table"][1, 0] if name == "latent_cache" else 45] = np.nan
    (output,) = backend(OP, inputs, causal=0)
    assert np.isnan(output[count:]).all()
    np.testing.assert_array_equal(bits(output[:count]), bits(clean[:count]))
