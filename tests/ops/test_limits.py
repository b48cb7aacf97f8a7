"""The limits of the ops in docs/limits.md: a call at one is served, and a call past it is refused by name."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvplug import KvplugError
from kvplug.cuda.device import Device
from kvplug.cuda.plans import plan_call
from kvplug.cuda.plans.schedule import MAX_LENGTH
from kvplug.dtypes import FLOAT8, FLOAT16, FLOAT32
from kvplug.ops import OPS
from kvplug.ops.checks import check_call
from kvplug.ops.schema import INT32_MAX
from kvplug.testing.backends import OnCpu, reference
from kvplug.testing.inputs import attention_inputs, ints, mla_prefill_inputs, write_inputs
from kvplug.testing.judge import allowance_for, assert_close, check
from kvplug.testing.recurrent_cases import LINEAR
from support.attention import both_cuda_kernels
from support.extremes import specs_of

WRITE, ATTEND, PREFILL, DECODE = "ReshapeAndCache", "XQAAttention", "MLAPrefill", "MLADecode"
H100 = Device(90, 132, 50 * 2**20)


def call_of(op, dtype=FLOAT16, **sizes):
    """Shapes alone, so that no memory is needed."""
    specs = [*specs_of(op, dtype, **sizes).values()]
    attributes = {"latent_size": 1, "scale": 1.0} if op == DECODE else {}
    return check_call(OPS[op], specs, attributes | ({"sinks": [0.0] * sizes["num_heads"]} if "sinks" in sizes else {}))


def plan_of(op, **sizes):
    return plan_call(OPS[op], call_of(op, **sizes), H100)


@pytest.mark.parametrize(
    "op, name, most",
    [
        *((op, "key_size", 1024) for op in (ATTEND, PREFILL, DECODE)),
        *((op, "value_size", 1024) for op in (ATTEND, PREFILL)),
        *((ATTEND, name, INT32_MAX) for name in ("tokens", "batch", "num_heads", "num_blocks", "block_size", "words")),
        *((LINEAR, name, 1024) for name in ("key_size", "value_size")),
    ],
)
def test_on_every_back_end(op, name, most):
    call_of(op, **{name: most})
    with pytest.raises(KvplugError, match=f"^{op}: .* with {name} from . to {most}"):
        call_of(op, **{name: most + 1})


@pytest.mark.parametrize(
    "op, others, name, most, words",
    [
        (ATTEND, {}, "num_heads", 2**16, "num_heads is 65537, but on a GPU it can be at most 65536"),
        (ATTEND, {}, "batch", 2**30, "batch is .* at most 1073741824"),
        (DECODE, {"num_heads": 128}, "tokens", 2**23, "tokens times num_heads is .* at most 1073741824"),
        (ATTEND, {"block_size": 16}, "num_blocks", 2**27 - 1, "num_blocks times block_size is .* at most 2147483647"),
        (PREFILL, {}, "keys", 2**31 - 4096, "keys is .* at most 2147479552"),
        (WRITE, {}, "kv_heads", 2**25 - 1, "kv_heads times the head size is .* at most 2147483647"),
        (ATTEND, {"sinks": True}, "num_heads", 766, "the scales and sinks are 769 values, .* at most 768"),
    ],
)
def test_on_a_gpu(op, others, name, most, words):
    assert plan_of(op, **others, **{name: most}).launches
    with pytest.raises(KvplugError, match=f"^{op}: {words}"):
        plan_of(op, **others, **{name: most + 1})


@pytest.mark.parametrize("op", OPS)
@settings(max_examples=50)
@given(data=st.data())
def test_any_sizes_are_refused_or_give_launches_that_a_gpu_can_take(op, data):
    """The driver takes 32-bit numbers, and would drop the rest of a larger one."""
    names = sorted({dim.name for tensor in OPS[op].inputs for dim in tensor.dims if not dim.is_fixed})
    extremes = st.sampled_from([2**16, 2**30, INT32_MAX, 2**32 + 1, 0, 1024])
    sizes = data.draw(st.dictionaries(st.sampled_from(names), extremes, min_size=1, max_size=3))
    try:
        plan = plan_of(op, dtype=data.draw(st.sampled_from([FLOAT16, FLOAT32])), **sizes)
    except KvplugError:
        return
    for launch in plan.launches:
        assert 0 < launch.grid[0] <= INT32_MAX
        assert 0 < launch.grid[1] < 2**16
        assert 0 < launch.threads <= 1024
        assert launch.shared_bytes <= H100.shared_bytes(1)


@both_cuda_kernels
@pytest.mark.parametrize("op", [ATTEND, PREFILL])
def test_the_longest_context_gives_what_a_short_one_gives(kernels, op, dtype):
    """Every entry of the table is the same block, and only the last rows are seen."""
    block_size, longest = 2**12, INT32_MAX if isinstance(kernels, OnCpu) else MAX_LENGTH
    length, shape = (longest - 1) % block_size + 1, {"block_size": block_size, "dtype": dtype, "window": 100}
    if op == ATTEND:
        inputs = attention_inputs([length], [3], heads=(2, 1), sizes=(64, 64), **shape)
        far = {"seq_lens": ints([longest])}
    else:
        inputs = mla_prefill_inputs([9], [3], offsets=[length - 9], heads=(1, 1), sizes=(128, 64, 128, 512), **shape)
        far = {"cache_offsets": ints([longest - 9])}
    far["block_table"] = np.full((1, math.ceil(longest / block_size)), inputs["block_table"][0, 0])
    allowance = allowance_for(kernels, op, inputs, {"window": 100})
    assert_close(kernels(op, inputs | far, window=100), reference(op, inputs, window=100), allowance)
    if longest < INT32_MAX:
        further = {name: array + 1 for name, array in far.items() if name != "block_table"}
        further["block_table"] = np.tile(far["block_table"], 2)
        assert np.isnan(kernels(op, inputs | further, window=100)[0]).all()


def test_the_cpu_takes_more_heads_than_a_gpu():
    heads = 2**16 + 1
    inputs = attention_inputs([3], heads=(heads, 1), sizes=(1, 1))
    check(OnCpu(), ATTEND, inputs, q_strides=[heads, 1, 1], num_heads=heads)


def test_scales_too_far_apart_for_float32_are_refused_on_a_gpu():
    specs = [*specs_of(PREFILL, FLOAT8).values()]
    assert plan_call(OPS[PREFILL], check_call(OPS[PREFILL], specs, {"q_scale": 2.0**64}), H100).launches
    call = check_call(OPS[PREFILL], specs, {"q_scale": 1e20, "k_scale": 1e-30, "cache_scale": 1e10})
    with pytest.raises(KvplugError, match=r"cache_scale / k_scale is 1e\+40"):
        plan_call(OPS[PREFILL], call, H100)


def test_the_highest_slot_is_written():
    inputs = write_inputs(1, heads=1, sizes=(1, 1), dtype=FLOAT16)
    cache = np.zeros((2**27, 16, 1, 1), FLOAT16)  # address space, of which one page is touched
    OnCpu()(WRITE, {"key": inputs["key"], "key_cache": cache, "slot_mapping": ints([INT32_MAX])}, has_value=0)
    assert cache[-1, -1] == inputs["key"][0]
