import numpy as np
import pytest

from kvplug.dtypes import FLOAT8, FLOAT16, FLOAT32
from kvplug.testing.backends import OnGpu, reference
from kvplug.testing.inputs import ints, mla_decode_inputs, mla_prefill_inputs
from kvplug.testing.judge import assert_close
from support.attention import both_cuda_kernels, checker, viewer
from support.backends import bits

OP = "MLADecode"
USUAL = {"latent_size": 32, "scale": 0.2}
check, seen = checker(OP, **USUAL), viewer(OP, **USUAL)


def counting_inputs(length, count, **options):
    """Scores are all 0, and latent p is one-hot, so that an output row shows what was seen."""
    inputs = mla_decode_inputs([length], [count], heads=1, block_size=32, **options)
    inputs["q"][:] = 0
    inputs["latent_cache"][inputs["block_table"][0, 0], :length, 0, :32] = np.eye(length, 32)
    return inputs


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


@both_cuda_kernels
def test_a_block_past_2_to_the_32_elements_gives_what_block_0_gives(kernels, dtype):
    inputs = mla_decode_inputs([70], heads=16, size=576, block_size=256, dtype=dtype, cache=FLOAT8)
    cache = np.zeros((30000, 256, 1, 576), FLOAT8)  # address space, of which two blocks are touched
    rows, outputs = inputs["latent_cache"][inputs["block_table"][0, 0]], []
    for block in (0, 29999):
        cache[0], cache[block] = np.nan, rows
        step = inputs | {"latent_cache": cache, "block_table": ints([[block]])}
        outputs += kernels(OP, step, latent_size=512, scale=0.07)
    assert np.isfinite(outputs[0]).all()
    np.testing.assert_array_equal(*map(bits, outputs))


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
