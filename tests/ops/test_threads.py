"""Threads that share a session, or make their own at once, get the bits that they would get alone."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from kvplug.dtypes import FLOAT32
from kvplug.ops import OPS
from kvplug.ops.schema import TensorSpec
from kvplug.ort import create_session
from kvplug.ort.one_op import one_op_model
from kvplug.ort.session import quiet_options
from kvplug.testing.backends import OnCpu
from kvplug.testing.inputs import (
    attention_inputs,
    merge_inputs,
    mla_decode_inputs,
    mla_prefill_inputs,
    write_inputs,
)
from kvplug.testing.judge import assert_same
from kvplug.testing.recurrent_cases import conv_inputs, linear_inputs

# Calls of one op differ in their shapes, or a mix-up would not show. Each has a split decode and a prefill.
STEPS = {
    "ReshapeAndCache": lambda n: write_inputs(500 + 100 * n),
    "XQAAttention": lambda n: attention_inputs([700 + 130 * n, 60], [1, 20 + n]),
    "MLAPrefill": lambda n: mla_prefill_inputs([300 + 130 * n, 60], [1, 40 + n]),
    "MLADecode": lambda n: mla_decode_inputs([700 + 130 * n, 60], [1, 20 + n]),
    "MergeAttention": lambda n: merge_inputs(FLOAT32, 5000 + n),
    "CausalConv1d": lambda n: conv_inputs(counts=[1, 40 + n], channels=1100 + n),
    "GatedLinearAttention": lambda n: linear_inputs(counts=[1, 40 + n], sizes=(32 + n, 48), delta_rule=False),
}
THREADS = 4


@pytest.mark.fast
@pytest.mark.parametrize("op", OPS)
def test_threads_share_a_session(op):
    steps = [STEPS[op](n) for n in range(THREADS)]
    attributes = {"latent_size": 32, "scale": 0.2} if op == "MLADecode" else {}
    specs = {name: TensorSpec(array.dtype, (None,) * array.ndim) for name, array in steps[0].items()}
    session = create_session(one_op_model(OPS[op], specs, attributes).SerializeToString(), quiet_options(2))
    alone = [session.run(None, inputs) for inputs in steps]
    with ThreadPoolExecutor(THREADS) as pool:
        for outputs, expected in zip(pool.map(partial(session.run, None), steps * 5), alone * 5, strict=True):
            assert_same(outputs, expected)


def test_threads_create_and_drop_sessions_at_once():
    steps, run = [STEPS["XQAAttention"](n) for n in range(THREADS)], partial(OnCpu(), "XQAAttention")
    with ThreadPoolExecutor(THREADS) as pool:
        for outputs, expected in zip(pool.map(run, steps * 3), [*map(run, steps)] * 3, strict=True):
            assert_same(outputs, expected)
