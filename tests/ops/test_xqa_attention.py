import numpy as np
import pytest

import kvplug.cuda
from kvplug.cuda.graphs import Graph
from kvplug.dtypes import FLOAT8, FLOAT16, FLOAT32, INT8
from kvplug.ort.library import available_kernels
from kvplug.testing.backends import reference
from kvplug.testing.cases import TYPE_PAIRS
from kvplug.testing.inputs import attention_inputs, ints
from kvplug.testing.judge import assert_close, assert_same
from support.attention import both_cuda_kernels, checker, viewer
from support.backends import bits
from support.device import attend, foreign, with_outputs

OP = "XQAAttention"
check, seen = checker(OP), viewer(OP)


def counting_inputs(length, count=1, dtype=FLOAT32, cache=None):
    """One head whose scores are all 0 and whose value p is one-hot, so that an output row shows what was seen."""
    return {
        "query": np.zeros((count, 1, 64), dtype),
        "key_cache": np.ones((1, length, 1, 64), cache or dtype),
        "value_cache": np.eye(length, 64).astype(cache or dtype).reshape(1, length, 1, 64),
        "block_table": ints([[0]]),
        "seq_lens": ints([length]),
        "cu_seqlens_q": ints([0, count]),
    }


def test_prefill_equals_torch(any_backend):
    import torch

    inputs = attention_inputs([50], [50], heads=(6, 2), block_size=50)
    block = inputs["block_table"][0, 0]
    tensors = (inputs["query"], inputs["key_cache"][block], inputs["value_cache"][block])
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(torch.from_numpy(tensor).transpose(0, 1) for tensor in tensors), is_causal=True, enable_gqa=True
    )
    assert_close(any_backend(OP, inputs), [expected.transpose(0, 1).numpy()])


@both_cuda_kernels
def test_each_query_has_its_own_window(any_backend, dtype):
    expected = [list(range(first, first + 4)) for first in (2, 3, 4, 5)]
    assert seen(any_backend, counting_inputs(9, 4, dtype), window=4) == expected


def test_a_draft_sees_its_ancestors_and_the_context(any_backend):
    inputs = counting_inputs(6, 4) | {"tree_mask": ints([[1], [3], [5 | 8], [11]])}
    assert seen(any_backend, inputs) == [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 2, 3, 5]]


@both_cuda_kernels
def test_drafts_without_a_context_share_out_an_fp8_cache(any_backend, dtype):
    inputs = counting_inputs(4, 4, dtype, FLOAT8) | {"tree_mask": ints([[1], [3], [5], [11]])}
    shares = np.array([[1, 0, 0, 0], [1 / 2, 1 / 2, 0, 0], [1 / 2, 0, 1 / 2, 0], [1 / 3, 1 / 3, 0, 1 / 3]])
    assert_close(any_backend(OP, inputs), [np.pad(shares, [(0, 0), (0, 60)])[:, None].astype(dtype)])


def test_a_drafts_window_counts_from_its_depth(any_backend):
    inputs = counting_inputs(6, 4) | {"tree_mask": ints([[1], [3], [5], [11]])}
    assert seen(any_backend, inputs, window=2) == [[1, 2], [2, 3], [2, 4], [3, 5]]


def test_a_sequence_longer_than_the_tree_mask_is_causal(any_backend):
    inputs = counting_inputs(33, 33) | {"tree_mask": np.zeros((33, 1), np.int32)}
    assert seen(any_backend, inputs) == [list(range(i + 1)) for i in range(33)]


def test_without_causal_every_query_sees_every_key(any_backend):
    assert seen(any_backend, counting_inputs(3, 5), causal=0) == [[0, 1, 2]] * 5


@pytest.mark.parametrize("sinks, lse", [({}, -np.inf), ({"sinks": [1.5]}, 1.5)])
def test_a_row_that_sees_nothing_gives_zero(any_backend, sinks, lse):
    inputs = counting_inputs(1) | {"tree_mask": ints([[0]])}
    assert_close(any_backend(OP, inputs, return_lse=1, **sinks), [np.zeros((1, 1, 64), FLOAT32), np.float32([[lse]])])


@pytest.mark.parametrize("count", [1, 40])
def test_the_sink_counts_once_however_the_keys_are_split(any_backend, count):
    inputs = attention_inputs([8192], [count], heads=(1, 1), window=3000)
    inputs["query"][:] = 0
    _, lse = any_backend(OP, inputs, window=3000, sinks=[7.0], softcap=3.0, return_lse=1)
    np.testing.assert_allclose(lse, np.log(3000 + np.exp(7)), rtol=1e-6)


@both_cuda_kernels
@pytest.mark.parametrize("cache", [None, INT8], ids=str)
def test_the_sink_is_not_capped_and_counts_once_under_a_short_window(any_backend, dtype, cache):
    inputs = attention_inputs([8192], heads=(1, 1), sizes=(64, 64), dtype=dtype, cache=cache, window=128)
    inputs["query"][:] = 0
    _, lse = any_backend(OP, inputs, window=128, sinks=[2.0], softcap=3.0, return_lse=1)
    np.testing.assert_allclose(lse, np.log(128 + np.exp(2)), rtol=1e-6)


def test_padding_gives_zero_and_no_sink(any_backend):
    output, lse = any_backend(OP, attention_inputs([9, 3], padding=2), sinks=[1.0] * 4, return_lse=1)
    assert not output[2:].any()
    assert np.isneginf(lse[2:]).all()
    assert np.isfinite(lse[:2]).all()


@pytest.mark.parametrize("dtype, cache", TYPE_PAIRS, ids=str)
def test_types(backend, dtype, cache):
    scales = {"k_scales": [0.03, 0.02], "v_scales": [0.05]} if cache in (INT8, FLOAT8) else {}
    check(backend, attention_inputs([150, 70], [1, 45], sizes=(72, 83), dtype=dtype, cache=cache), **scales)


@pytest.mark.parametrize("group", [1, 2, 3, 4, 5, 6, 7, 13, 24, 32, 33])
def test_group_sizes(backend, group):
    check(backend, attention_inputs([131, 20], [1, 3], heads=(2 * group, 2)))


@pytest.mark.parametrize("kernels", available_kernels(), indirect=True)
@pytest.mark.parametrize("dtype, cache", TYPE_PAIRS, ids=str)
@pytest.mark.parametrize("sizes", [(96, 80), (48, 16), (16, 37)], ids=str)
def test_each_small_count_of_rows(kernels, dtype, cache, sizes):
    """The CPU has a kernel for each count and type. These sizes leave its unrolled loops something over."""
    lengths = [131, 9, 17, 33, 8, 20, 16, 40, 12]
    check(
        kernels,
        attention_inputs(lengths, range(1, 10), heads=(2, 2), sizes=sizes, dtype=dtype, cache=cache),
        scale=0.01,
    )


@pytest.mark.parametrize("kernels", available_kernels(), indirect=True)
@pytest.mark.parametrize("dtype, cache", TYPE_PAIRS, ids=str)
def test_long_rows_of_ungrouped_heads(kernels, dtype, cache):
    options = {"heads": (17, 17), "sizes": (64, 128), "block_size": 5, "window": 290}
    inputs = attention_inputs([300, 1, 9, 129], dtype=dtype, cache=cache, **options)
    scales = {"k_scales": [0.03], "v_scales": np.linspace(0.01, 0.05, 17).tolist()} if cache in (INT8, FLOAT8) else {}
    check(kernels, inputs, window=290, **scales)


@both_cuda_kernels
def test_each_of_48_heads_reads_its_own_kv_head(any_backend, dtype):
    inputs = attention_inputs([20], heads=(48, 2), sizes=(64, 64), dtype=dtype)
    inputs["value_cache"][:] = [[0], [1]]
    assert_close(any_backend(OP, inputs), [np.repeat([0, 1], 24 * 64).reshape(1, 48, 64).astype(dtype)])


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)
def test_heads_too_large_for_tensor_cores(backend, dtype):
    check(backend, attention_inputs([40, 9], [1, 9], heads=(8, 4), sizes=(512, 512), dtype=dtype))


@pytest.mark.parametrize("sizes", [(1, 1), (13, 5), (64, 64), (80, 96), (192, 128), (1024, 1024)], ids=str)
def test_head_sizes(backend, sizes):
    check(backend, attention_inputs([70, 40], [1, 30], heads=(6, 3), sizes=sizes))


@pytest.mark.parametrize("block_size", [1, 7, 16, 256])
def test_rows_past_the_length_never_reach_the_output(backend, block_size):
    check(backend, attention_inputs([1, 2, 3, 5, 15, 16, 17, 63, 64, 65, 129], block_size=block_size))


@both_cuda_kernels
def test_nan_in_unused_rows_gives_what_zeros_give(backend, dtype):
    inputs = attention_inputs([1, 3], sizes=(64, 64), dtype=dtype)
    zeroed = {name: np.nan_to_num(inputs[name]) for name in ("key_cache", "value_cache")}
    np.testing.assert_array_equal(bits(backend(OP, inputs)[0]), bits(backend(OP, inputs | zeroed)[0]))


@pytest.mark.parametrize("dtype, size", [(FLOAT32, 8), (FLOAT16, 64)], ids=str)
def test_a_window_may_start_on_any_row_of_a_tile(backend, dtype, size):
    inputs = attention_inputs(range(129, 201), heads=(1, 1), sizes=(size, size), dtype=dtype, window=128)
    check(backend, inputs, window=128)


@pytest.mark.parametrize("window", [0, 300])
def test_long_sequences_in_a_mixed_step(backend, window):
    check(backend, attention_inputs([2500, 0, 2200, 400, 9], [1, 0, 20, 400, 0], window=window), window=window)


@pytest.mark.parametrize("softcap", [0.01, 5.0, 50.0, 1e6])
def test_softcaps(backend, softcap):
    check(backend, attention_inputs([90, 30], [1, 30]), softcap=softcap, scale=1.0)


@pytest.mark.parametrize("scale", [0.0, -0.5, 6.0])
def test_scales(backend, scale):
    check(backend, attention_inputs([300, 30], [1, 30]), scale=scale)


def test_a_query_inside_a_packed_buffer(backend):
    inputs = attention_inputs([30, 25], [1, 25])
    packed = np.full((26, 3 + 4 * 50), np.nan, np.float32)
    packed[:, 3:].reshape(26, 4, 50)[..., :32] = inputs["query"]
    outputs = backend(OP, inputs | {"query": packed}, q_strides=[203, 50, 1], q_offset=3, num_heads=4)
    assert_close(outputs, reference(OP, inputs))


def test_no_tokens(backend):
    check(backend, attention_inputs([4], [0]))


@pytest.mark.parametrize("padding", [0, 2])
def test_no_sequences(kernels, padding):
    check(kernels, attention_inputs([], padding=padding))


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("name", ["key_cache", "value_cache"])
@pytest.mark.parametrize("dtype, cache", [(FLOAT32, FLOAT32), (FLOAT16, FLOAT16), (FLOAT16, FLOAT8)], ids=str)
def test_nan_spoils_its_own_sequence_and_no_other(backend, dtype, cache, name, count):
    inputs = attention_inputs([40, 40], [count, count], heads=(8, 2), sizes=(64, 64), dtype=dtype, cache=cache)
    (clean,) = backend(OP, inputs)
    inputs[name][inputs["block_table"][0, 0], 3] = np.nan
    (output,) = backend(OP, inputs)
    assert np.isnan(output[:count]).all()
    np.testing.assert_array_equal(bits(output[count:]), bits(clean[count:]))


@both_cuda_kernels
def test_a_graph_captured_at_129_tokens_equals_a_plain_launch_at_4097(cuda, dtype):
    inputs = attention_inputs([4097], heads=(4, 1), sizes=(64, 64), dtype=dtype)
    plain = attend(inputs)
    arrays = foreign(with_outputs(inputs | {"seq_lens": ints([129])}))
    graph = Graph(lambda stream: kvplug.cuda.xqa_attention(**arrays, stream=stream))
    arrays["seq_lens"].view.upload(inputs["seq_lens"])
    graph.launch(0)
    assert_same([arrays["output"].get(), arrays["lse"].get()], plain)
