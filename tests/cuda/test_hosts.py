"""Direct calls, the CUDA provider and the TensorRT plugins share their kernels, but each has its own way to them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import emulator
from kvplug import KvplugError
from kvplug.cuda.run import run_op
from kvplug.dtypes import FLOAT16, INT8
from kvplug.ops.schema import INT32_MAX
from kvplug.testing import gpu_cases, on_engine
from kvplug.testing.backends import OnGpu, reference
from kvplug.testing.inputs import ints, write_inputs
from kvplug.testing.judge import assert_same
from kvplug.testing.on_provider import run_on_provider
from ops import test_merge_attention as merge
from ops import test_mla_prefill as prefill
from ops import test_reshape_and_cache as write
from ops import test_xqa_attention as attend
from support.cuda_provider import emulated_cuda_provider
from support.extremes import GOOD_CALLS, out_of_range

HOSTS = {"direct": run_op, "provider": run_on_provider, "engine": on_engine.run_on_engine}
through_a_runtime = pytest.mark.parametrize("host", ["provider", "engine"], indirect=True)


@pytest.fixture(params=HOSTS)
def host(request, stand_in, monkeypatch):
    with emulated_cuda_provider(monkeypatch):
        yield OnGpu(execute=HOSTS[request.param])


def assert_refused(host, good, words, spoil):
    """`OnGpu` checks a call before its host sees it, so the call is spoilt after that."""

    def execute(op, read, written, attributes):
        read, attributes = spoil(read, attributes)
        with emulator.profile() as launches, pytest.raises(KvplugError, match=f"{good.op}: {words}"):
            host.execute(op, read, written, attributes)
        assert not launches

    good.on(replace(host, execute=execute))


@pytest.mark.parametrize("op", GOOD_CALLS)
def test_every_attribute_refuses_values_out_of_its_range(host, op):
    """TensorRT's parser keeps the low 32 bits of an integer, which may well be in range."""
    for words, bad in out_of_range(op):
        assert_refused(host, GOOD_CALLS[op], words, lambda read, _, bad=bad: (read, bad.attributes))


@pytest.mark.parametrize(
    "op, placement, words",
    [
        ("ReshapeAndCache", {"k_strides": [INT32_MAX, INT32_MAX, 1]}, "key has 240 elements, .* reach 10737418259"),
        ("ReshapeAndCache", {"v_strides": [80, 40, 1], "v_offset": INT32_MAX}, "value has 400 .* reach 2147484047"),
        ("XQAAttention", {"q_strides": [2**30, 32, 1], "num_heads": 4}, "query has 768 .* reach 5368709248"),
        ("XQAAttention", {"q_strides": [128, 32, 1], "num_heads": 4, "q_offset": 1}, "query has 768 .* reach 769"),
    ],
    ids=["strides", "offset", "query strides", "query offset"],
)
def test_a_placement_past_the_buffer_is_refused(host, op, placement, words):
    assert_refused(host, GOOD_CALLS[op], words, lambda read, attributes: (read, attributes | placement))


def test_too_few_slots_are_refused(host):
    def spoil(read, attributes):
        return [view.part(0, (3,)) if len(view.shape) == 1 else view for view in read], attributes

    assert_refused(host, GOOD_CALLS["ReshapeAndCache"], r"slot_mapping has shape \[3\]", spoil)


@through_a_runtime
def test_bad_indices_touch_nothing_else(host):
    gpu_cases.spoil_one_sequence(host)
    inputs = write_inputs() | {"slot_mapping": ints([3, 12, INT32_MAX, -(2**31), 11])}
    expected = reference("ReshapeAndCache", inputs | {"slot_mapping": ints([3, -1, -1, -1, 11])})
    assert_same(host("ReshapeAndCache", inputs), expected)


EXACT_VALUES = [
    *(
        partial(test, dtype=FLOAT16)
        for test in (
            attend.test_each_query_has_its_own_window,
            partial(attend.test_a_window_may_start_on_any_row_of_a_tile, size=64),
            partial(attend.test_the_sink_is_not_capped_and_counts_once_under_a_short_window, cache=INT8),
            attend.test_nan_in_unused_rows_gives_what_zeros_give,
            attend.test_each_of_48_heads_reads_its_own_kv_head,
            attend.test_drafts_without_a_context_share_out_an_fp8_cache,
            attend.test_heads_too_large_for_tensor_cores,
            prefill.test_lse_is_a_natural_logarithm_that_weighs_a_merge,
            prefill.test_the_mask_is_aligned_to_the_last_key,
            prefill.test_a_chunk_without_keys_for_a_sequence_writes_it_zeros,
        )
    ),
    partial(write.test_too_few_slots_are_refused_and_padded_ones_write_their_rows_alone),
    partial(write.test_rows_off_16_byte_bounds_are_copied_exactly),
    partial(write.test_fp8_saturates_and_keeps_nan),
    partial(merge.test_the_merge_of_two_empty_sides_is_an_empty_side),
]


@through_a_runtime
@pytest.mark.parametrize("test", EXACT_VALUES, ids=lambda test: test.func.__name__.removeprefix("test_"))
def test_what_breaks_other_kernels(host, test):
    test(host)


def test_threads_each_get_the_bits_that_they_would_alone(host):
    steps = [gpu_cases.step([40 + 30 * index, 3], [1 + index % 3, 1]) for index in range(6)]
    run = partial(host, "XQAAttention", return_lse=1)
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(run, steps))
    for inputs, outputs in zip(steps, together, strict=True):
        assert np.isfinite(outputs[1]).all()
        assert_same(outputs, run(inputs))
