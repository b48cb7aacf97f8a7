import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvplug.dtypes import FLOAT16, FLOAT32, QUANTISED_RANGE
from kvplug_cli.selftest import judge
from kvplug_cli.selftest.backends import OnCpu, OnGpu, reference
from kvplug_cli.selftest.cases import TYPE_PAIRS
from kvplug_cli.selftest.inputs import ints, mla_decode_inputs, mla_prefill_inputs
from kvplug_cli.selftest.judge import assert_close
from support.backends import bits

OP = "MLADecode"
USUAL = {"latent_size": 32, "scale": 0.2}


def counting_inputs(length, count, **options):
    """Scores are all 0, and latent p is one-hot, so that an output row shows what was seen."""
    inputs = mla_decode_inputs([length], [count], heads=1, block_size=32, **options)
    inputs["q"][:] = 0
    inputs["latent_cache"][inputs["block_table"][0, 0], :length, 0, :32] = np.eye(length, 32)
    return inputs


def check(backend, inputs, **attributes):
    judge.check(backend, OP, inputs, return_lse=1, **USUAL | attributes)


def seen(backend, inputs, **attributes):
    output, lse = backend(OP, inputs, return_lse=1, **USUAL | attributes)
    keys = [np.flatnonzero(row).tolist() for row in output[:, 0]]
    np.testing.assert_allclose(np.exp(lse[:, 0]), [*map(len, keys)], rtol=1e-5)
    return keys


def test_it_equals_prefill_over_the_up_projected_latents(any_backend):
    inputs = mla_decode_inputs([50], [9], block_size=50)
    key_up, value_up = np.random.default_rng(1).standard_normal((2, 4, 32, 20), FLOAT32) / 6
    latents = inputs["latent_cache"][inputs["block_table"][0, 0], :, 0, :32]
    prefill = mla_prefill_inputs([50], [9], sizes=(20, 8, 20, 32))
    prefill |= {name: inputs[name] for name in ("latent_cache", "block_table")}
    prefill |= {"k_nope": np.einsum("tr,hrd->thd", latents, key_up), "v": np.einsum("tr,hrd->thd", latents, value_up)}
    inputs["q"][..., :32] = np.einsum("thd,hrd->thr", prefill["q"][..., :20], key_up)
    inputs["q"][..., 32:] = prefill["q"][..., 20:]
    (output,) = any_backend(OP, inputs, **USUAL)
    assert_close([np.einsum("thr,hrd->thd", output, value_up)], reference("MLAPrefill", prefill, scale=0.2))


def test_each_query_has_its_own_window(any_backend):
    assert seen(any_backend, counting_inputs(9, 3), window=2) == [[5, 6], [6, 7], [7, 8]]


@pytest.mark.parametrize(
    "window, expected",
    [(0, [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 2, 3, 5]]), (2, [[1, 2], [2, 3], [2, 4], [3, 5]])],
)
def test_a_draft_sees_its_ancestors_and_the_context(any_backend, window, expected):
    inputs = counting_inputs(6, 4) | {"tree_mask": ints([[1], [3], [5 | 8], [11]])}
    assert seen(any_backend, inputs, window=window) == expected


@pytest.mark.parametrize("length", [0, 3])
@pytest.mark.parametrize("count", [5, 40])
def test_without_causal_every_query_sees_the_prefix_and_padding_nothing(any_backend, length, count):
    inputs = counting_inputs(length, count, padding=1)
    assert seen(any_backend, inputs, causal=0) == [*[list(range(length))] * count, []]


@pytest.mark.parametrize("heads", [1, 16, 41])
def test_long_sequences_are_split(backend, heads):
    check(backend, mla_decode_inputs([1100, 0, 5], [1, 0, 1], heads=heads))


@pytest.mark.parametrize("padding", [0, 2])
def test_no_sequences(kernels, padding):
    check(kernels, mla_decode_inputs([], padding=padding))


def test_65536_sequences_are_all_written(kernels):
    if isinstance(kernels, OnGpu):
        pytest.skip("`make test-all` runs this on CUDA")
    check_65536_sequences(kernels)


@pytest.mark.exhaustive
def test_65536_sequences_are_all_written_on_cuda(cuda):
    check_65536_sequences(cuda)


def check_65536_sequences(backend):
    """With one key each, an output is its sequence's latent."""
    order = np.arange(65536, dtype=np.int32)
    rows = np.random.default_rng(0).standard_normal((len(order), 1, 1, 8), FLOAT32)
    inputs = {"q": np.zeros_like(rows[:, 0]), "latent_cache": rows, "block_table": order[:, None]}
    inputs |= {"seq_lens": np.ones_like(order), "cu_seqlens_q": ints([*order, len(order)])}
    assert_close(backend(OP, inputs, latent_size=4, scale=1.0), [rows[:, 0, :, :4]])


@pytest.mark.parametrize("count", [1, 20])
def test_nan_spoils_its_own_sequence_and_no_other(backend, count):
    inputs = mla_decode_inputs([40, 40], [count, count], size=576, dtype=FLOAT16)
    (clean,) = backend(OP, inputs, latent_size=512, scale=0.07)
    inputs["latent_cache"][inputs["block_table"][0, 0], 3] = np.nan
    (output,) = backend(OP, inputs, latent_size=512, scale=0.07)
    assert np.isnan(output[:count]).all()
    np.testing.assert_array_equal(bits(output[count:]), bits(clean[count:]))


@pytest.mark.parametrize("heads", [16, 128])
def test_a_result_does_not_depend_on_threads_or_neighbours(heads):
    inputs = mla_decode_inputs([30, 2500], [7, 1], heads=heads)
    (together,) = OnCpu(threads=4)(OP, inputs, **USUAL)
    own = {name: inputs[name][1:] for name in ("block_table", "seq_lens")}
    own |= {"q": inputs["q"][7:], "cu_seqlens_q": ints([0, 1])}
    np.testing.assert_array_equal(bits(OnCpu(threads=1)(OP, inputs | own, **USUAL)[0]), bits(together[7:]))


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
    causal = draw(st.sampled_from([1, 1, 0]))
    counts = draw(st.lists(st.sampled_from([0, 1, 1, 2, 7, 33]), min_size=1, max_size=3))
    lengths = [causal * count + draw(st.integers(0, 200)) for count in counts]
    window, words = causal * draw(st.sampled_from([0, 0, 2, 5, 100])), causal * draw(st.integers(0, 2))
    if isinstance(backend, OnGpu):  # where each choice of types and sizes is compiled apart
        dtype = cache = draw(st.sampled_from([FLOAT32, FLOAT16]))
        latent_size, rotary_size = 32, 8
    else:
        dtype, cache = draw(st.sampled_from(TYPE_PAIRS))
        latent_size, rotary_size = draw(st.integers(1, 70) | st.just(400)), draw(st.integers(0, 20))
    inputs = mla_decode_inputs(
        lengths,
        counts,
        heads=draw(st.sampled_from([1, 3, 5, 16])),
        size=latent_size + rotary_size,
        block_size=draw(st.integers(1, 40)),
        dtype=dtype,
        cache=cache,
        window=window,
        padding=draw(st.integers(0, 2)),
        tree_words=words,
    )
    cache_scale = 0.03 if cache in QUANTISED_RANGE else 1.0
    check(backend, inputs, latent_size=latent_size, causal=causal, window=window, cache_scale=cache_scale)
