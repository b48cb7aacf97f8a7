import numpy as np
import pytest

from kvplug.dtypes import BFLOAT16, FLOAT16, FLOAT32
from kvplug.testing.backends import reference
from kvplug.testing.inputs import attention_inputs, ints, merge_inputs
from kvplug.testing.judge import assert_close, assert_same

OP = "MergeAttention"


def test_a_prefix_and_the_rest_merge_into_the_whole(any_backend):
    whole, sinks = attention_inputs([52], [20]), [0.5, 1.0, 2.0, 3.0]
    prefix = whole | {"seq_lens": ints([32])}
    rest = whole | {"block_table": whole["block_table"][:, 2:], "seq_lens": ints([20])}
    sides = [
        *any_backend("XQAAttention", prefix, causal=0, return_lse=1),
        *any_backend("XQAAttention", rest, sinks=sinks, return_lse=1),
    ]
    merged = any_backend(OP, dict(zip(merge_inputs(), sides, strict=True)))
    assert_close(merged, reference("XQAAttention", whole, sinks=sinks, return_lse=1))


def test_an_empty_side_counts_for_nothing_whatever_it_holds(any_backend):
    inputs = merge_inputs()
    inputs["output_a"][:2], inputs["lse_a"][:2] = np.nan, -np.inf
    inputs["output_b"][1:3], inputs["lse_b"][1:3] = np.inf, -np.inf
    output, lse = any_backend(OP, inputs)
    assert_close([output[0], lse[0]], [inputs["output_b"][0], inputs["lse_b"][0]])
    assert_close([output[2], lse[2]], [inputs["output_a"][2], inputs["lse_a"][2]])
    assert not output[1].any()
    assert np.isneginf(lse[1]).all()


def test_the_merge_of_two_empty_sides_is_an_empty_side(any_backend):
    real = merge_inputs()
    nothing = np.full_like(real["lse_a"], -np.inf)
    output, lse = any_backend(OP, real | {"lse_a": nothing, "lse_b": nothing})
    assert_same([output, lse], [np.zeros_like(output), nothing])
    assert_same(any_backend(OP, real | {"output_a": output, "lse_a": lse}), [real["output_b"], real["lse_b"]])


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("shift", [0, 200, -200])
@pytest.mark.parametrize("size", [21, 5000])
def test_equals_the_reference(backend, dtype, shift, size):
    inputs = merge_inputs(dtype, size)
    inputs["lse_a"] += shift
    inputs["lse_b"] += shift
    assert_close(backend(OP, inputs), reference(OP, inputs))
