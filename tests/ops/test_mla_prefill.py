import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, QUANTISED_RANGE
from kvplug_cli.selftest import judge
from kvplug_cli.selftest.backends import OnCpu, OnGpu
from kvplug_cli.selftest.cases import TYPE_PAIRS
from kvplug_cli.selftest.inputs import ints, mla_prefill_inputs
from kvplug_cli.selftest.judge import assert_close
from support.backends import bits

OP = "MLAPrefill"
# The self-test compiles the CUDA kernels for these anyway.
DEEPSEEK = (128, 64, 128, 512)


def counting_inputs(lengths, counts, **options):
    """Scores are all 0, and the value of packed key p is one-hot, so that an output row shows what was seen."""
    inputs = mla_prefill_inputs(lengths, counts, heads=(1, 1), **options)
    inputs["q"][:] = 0
    inputs["v"][:, 0] = np.eye(*inputs["v"][:, 0].shape)
    return inputs


def check(backend, inputs, **attributes):
    judge.check(backend, OP, inputs, return_lse=1, **attributes)


def seen(backend, inputs, **attributes):
    output, lse = backend(OP, inputs, return_lse=1, **attributes)
    keys = [np.flatnonzero(row).tolist() for row in output[:, 0]]
    np.testing.assert_allclose(np.exp(lse[:, 0]), [*map(len, keys)], rtol=1e-5)
    return keys


def test_it_equals_torch_on_the_joined_keys(any_backend):
    inputs = mla_prefill_inputs([50], offsets=[7], heads=(4, 2), block_size=57)
    rotary = inputs["latent_cache"][inputs["block_table"][0, 0], 7:, :, 48:]
    keys = np.concatenate([inputs["k_nope"], rotary.repeat(2, 1)], axis=2)
    tensors = (torch.from_numpy(tensor).transpose(0, 1) for tensor in (inputs["q"], keys, inputs["v"]))
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)
    assert_close(any_backend(OP, inputs), [expected.transpose(0, 1).numpy()])


def test_the_mask_is_aligned_to_the_last_key(any_backend):
    assert seen(any_backend, counting_inputs([4, 2], [2, 4])) == [[0, 1, 2], [0, 1, 2, 3], [], [], [4], [4, 5]]


def test_each_query_has_its_own_window(any_backend):
    inputs = counting_inputs([9], [3], offsets=[14], window=2)
    assert seen(any_backend, inputs, window=2) == [[5, 6], [6, 7], [7, 8]]


def test_the_widest_window_hides_nothing_from_more_queries_than_keys(any_backend):
    assert seen(any_backend, counting_inputs([2], [6]), window=2**31 - 1) == [[], [], [], [], [0], [0, 1]]


def test_a_chunk_without_keys_for_a_sequence_gives_it_zeros(any_backend):
    assert seen(any_backend, counting_inputs([0, 5], [2, 2]), causal=0) == [[], [], *[[0, 1, 2, 3, 4]] * 2]


def test_padding_neither_sees_nor_is_seen(any_backend):
    inputs = counting_inputs([2], [2], padding=2)
    inputs["q"][2:] = inputs["v"][2:] = np.nan
    assert seen(any_backend, inputs, causal=0) == [[0, 1], [0, 1], [], []]


def test_lse_is_a_natural_logarithm_that_weighs_a_merge(any_backend):
    many, one = counting_inputs([64], [1]), counting_inputs([1], [1])
    many["v"][:], one["v"][:] = 0, 1
    parts = [part for inputs in (many, one) for part in any_backend(OP, inputs, causal=0, return_lse=1)]
    np.testing.assert_allclose(parts[1], np.log(64), rtol=1e-6)
    output, _ = any_backend("MergeAttention", dict(zip(["output_a", "lse_a", "output_b", "lse_b"], parts, strict=True)))
    np.testing.assert_allclose(output, 1 / 65, rtol=1e-5)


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


def test_a_result_does_not_depend_on_threads_or_neighbours():
    inputs = mla_prefill_inputs([30, 2500], [1, 40])
    (together,) = OnCpu(threads=4)(OP, inputs)
    own = {"q": inputs["q"][1:], "k_nope": inputs["k_nope"][30:], "v": inputs["v"][30:]}
    own |= {"block_table": inputs["block_table"][1:], "cu_seqlens_q": ints([0, 40]), "cu_seqlens_k": ints([0, 2500])}
    np.testing.assert_array_equal(bits(OnCpu(threads=1)(OP, inputs | own)[0]), bits(together[1:]))


def test_any_step_equals_the_reference(backend):
    if isinstance(backend, OnGpu):
        pytest.skip("`make test-all` draws steps for CUDA")
    check_steps(backend, 20 if isinstance(backend, OnCpu) else 6)


@pytest.mark.exhaustive
def test_many_steps_equal_the_reference(backend):
    check_steps(backend, 200 if isinstance(backend, OnCpu) else 30)


def check_steps(backend, examples):
    settings(max_examples=examples)(given(st.data())(lambda data: check_any_step(backend, data)))()


def check_any_step(backend, data):
    draw = data.draw
    counts = draw(st.lists(st.sampled_from([0, 1, 1, 2, 7, 33, 61]), min_size=1, max_size=3))
    lengths = [draw(st.just(count) | st.integers(0, 200)) for count in counts]
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    causal = draw(st.sampled_from([1, 1, 0]))
    window = causal * draw(st.sampled_from([0, 0, 2, 5, 100]))
    if isinstance(backend, OnGpu):  # where each choice of types and sizes is compiled apart
        dtype = cache = draw(st.sampled_from([FLOAT32, FLOAT16]))
        sizes = (32, 16, 32, 48)
    else:
        dtype, cache = draw(st.sampled_from([*TYPE_PAIRS, (FLOAT8, FLOAT8), (FLOAT8, INT8)]))
        sizes = draw(st.tuples(st.integers(1, 70), st.integers(1, 40), st.integers(1, 70), st.integers(0, 20)))
    inputs = mla_prefill_inputs(
        lengths,
        counts,
        offsets=draw(st.none() | st.tuples(*(st.integers(0, 70 if length else 0) for length in lengths))),
        heads=(kv_heads * group, kv_heads),
        sizes=sizes,
        block_size=draw(st.integers(1, 40)),
        dtype=dtype,
        cache=cache,
        window=window,
        padding=draw(st.integers(0, 2)),
    )
    scales = {"q_scale": 0.7, "k_scale": 1.2, "v_scale": 3.0} if dtype == FLOAT8 else {}
    check(
        backend, inputs, causal=causal, window=window, cache_scale=0.03 if cache in QUANTISED_RANGE else 1.0, **scales
    )
