"""CausalConv1d and GatedLinearAttention: known results, extreme values, and what the layout of a step cannot change."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import strategies as st

from kvplug.dtypes import BFLOAT16, FLOAT32
from kvplug.testing.backends import OnCpu, reference
from kvplug.testing.inputs import ints
from kvplug.testing.judge import assert_close, assert_same, check
from kvplug.testing.recurrent_cases import CONV, LINEAR, RECURRENT_CASES, conv_inputs, linear_inputs
from support.backends import lowered
from support.drawn_calls import RECURRENT_OPS, DrawnCall, recurrent_calls
from support.examples import drawing_options, efforts, examples
from support.guarded import guarded

both_ops = pytest.mark.parametrize("op", RECURRENT_OPS)
BY_TOKEN = {"input", "query", "key", "value", "log_decay", "beta", "state_slot_mapping"}


def floats(values):
    return np.array(values, FLOAT32)


def step_of(op, counts, **step):
    if op == CONV:
        return DrawnCall(op, conv_inputs(counts=counts, dtype=FLOAT32, **step), {"silu": 1})
    return DrawnCall(op, linear_inputs(counts=counts, dtype=FLOAT32, **step), {"l2_norm": 1})


def piece(call, tokens, initial_slot, state):
    """A call in which these tokens are the only sequence."""
    rows = {name: array[tokens].copy() for name, array in call.inputs.items() if name in BY_TOKEN}
    bounds = ints([0, len(rows["state_slot_mapping"])])
    return call.given(**rows, state=state, initial_state_slots=ints([initial_slot]), cu_seqlens_q=bounds)


def one_sequence(state, mapping):
    indices = {"initial_state_slots": [0], "state_slot_mapping": mapping, "cu_seqlens_q": [0, len(mapping)]}
    return {"state": floats(state)} | {name: ints(values) for name, values in indices.items()}


def test_a_convolution_that_is_worked_out_by_hand(any_backend):
    pool = one_sequence([[[1], [2]], [[9], [9]]], [1, -1, 0])
    inputs = {"input": floats([[3], [4], [5]]), "weight": floats([[100, 1]]), **pool, "bias": floats([0.5])}
    output, state = any_backend(CONV, inputs, dilation=2)
    assert output.ravel().tolist() == [103.5, 204.5, 305.5]
    assert state[..., 0].tolist() == [[4, 5], [2, 3]]


@pytest.mark.parametrize(
    "beta, outputs, last_state", [({}, [36, 10], [6, 5]), ({"beta": floats([[0.5], [1]])}, [24, 6], [3, 3])]
)
def test_linear_attention_that_is_worked_out_by_hand(any_backend, beta, outputs, last_state):
    """Each token halves the state, at first (4, 8). The first writes 10 to one row, and the second 3 to the other."""
    inputs = {
        "query": floats([[[1, 1.5]], [[0, 1]]]),
        "key": floats([[[1, 0]], [[0, 1]]]),
        "value": floats([[[10]], [[3]]]),
        "log_decay": np.log(floats([[0.5], [0.5]])),
        **one_sequence([[[[4], [8]]]], [-1, 0]),
        **beta,
    }
    output, state = any_backend(LINEAR, inputs, scale=2.0)
    np.testing.assert_allclose(output.ravel(), outputs, rtol=1e-6)
    np.testing.assert_allclose(state.ravel(), last_state, rtol=1e-6)


@pytest.mark.parametrize("op, shape", [(CONV, {}), (LINEAR, {}), (LINEAR, {"delta_rule": False})])
def test_the_reference_agrees_with_onnx_runtimes_own_ops(op, shape):
    import onnxruntime

    from kvplug.ort.session import quiet_options
    from kvplug.testing.backends import run_model
    from kvplug_bench.peers.recurrent import OUTPUTS, contrib_call, swapped
    from support.backends import described, make_model

    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32):
        pytest.skip("this ONNX Runtime has no such ops")
    call = step_of(op, [20, 1, 5], **shape)
    slots = call.inputs["initial_state_slots"]
    peer = contrib_call(op, call.inputs, call.attributes)
    inputs = peer.inputs | {"state": swapped(call.inputs["state"][slots])}
    model = make_model([peer.node], [described(*item) for item in inputs.items()], OUTPUTS)
    model.opset_import.add(domain=peer.node.domain, version=1)
    output, state = run_model(model, inputs, quiet_options(1))
    expected_output, expected_state = call.on(reference)
    assert_close([output, swapped(state)], [expected_output, expected_state[slots]])


@pytest.mark.parametrize("name", [name for name in RECURRENT_CASES if "Qwen" not in name and "70 seq" not in name])
def test_the_lowering_passes_the_self_tests_cases(name):
    RECURRENT_CASES[name](lowered)


@efforts
@both_ops
def test_a_sequence_may_be_split_anywhere_and_run_alone(backend, op, effort):
    @examples(backend, effort * 6)
    def _(draw):
        call = draw(recurrent_calls(op, **drawing_options(backend)))
        expected_output, expected_state = call.on(reference)
        pool = call.inputs["state"]
        spare = len(pool)
        pool = np.concatenate([pool, np.full_like(pool[:1], np.nan)])
        bounds = pairwise(call.inputs["cu_seqlens_q"].tolist())
        for slot, (first, end) in zip(call.inputs["initial_state_slots"], bounds, strict=True):
            if end - first < 2:
                continue
            cut = draw(st.integers(first + 1, end - 1))
            head = piece(call, slice(first, cut), slot, pool)
            head.inputs["state_slot_mapping"][-1] = spare
            before, between = head.on(backend)
            after, state = piece(call, slice(cut, end), spare, between).on(backend)
            written = [slot for slot in call.inputs["state_slot_mapping"][cut:end] if slot >= 0]
            found = [np.concatenate([before, after]), state[written]]
            assert_close(found, [expected_output[first:end], expected_state[written]])


@pytest.mark.parametrize("op, shape", [(CONV, {"channels": 1100}), (LINEAR, {"heads": (16, 64), "sizes": (8, 16)})])
def test_on_the_cpu_threads_and_neighbours_change_no_bit(op, shape):
    call = step_of(op, [70, 1, 9], snapshots=[30], **shape)
    output, state = call.on(OnCpu(threads=4))
    for slot, (first, end) in zip(call.inputs["initial_state_slots"], [(0, 70), (70, 71), (71, 80)], strict=True):
        alone, pool = piece(call, slice(first, end), slot, call.inputs["state"]).on(OnCpu(threads=1))
        assert_same([alone, pool[slot]], [output[first:end], state[slot]])


@pytest.mark.parametrize("heads", [(16, 32), (2, 48), (1, 64), (7, 70)], ids=str)
def test_heads_that_share_a_task(kernels, heads):
    inputs = linear_inputs(counts=[1, 18], fresh=[1], snapshots=[2], heads=heads, sizes=(8, 16), dtype=FLOAT32)
    check(guarded(kernels), LINEAR, inputs, l2_norm=1)


@pytest.mark.parametrize("sizes", [(1024, 16), (3, 1024), (1, 1)], ids=str)
def test_the_largest_and_smallest_heads(kernels, sizes):
    check(guarded(kernels), LINEAR, linear_inputs(counts=[1, 17], heads=(1, 1), sizes=sizes), l2_norm=1)


@both_ops
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_no_other_sequence(backend, op, poison):
    call = step_of(op, [1, 20, 1, 20])
    expected_output, expected_state = call.on(reference)
    slots = call.inputs["initial_state_slots"]
    call.inputs["state"][slots[0]] = poison
    for name in BY_TOKEN.intersection(call.inputs) - {"state_slot_mapping"}:
        call.inputs[name][20] = poison
    output, state = call.on(backend)
    assert not np.isfinite(output[[0, 20]]).any()
    assert_close([output[21:], state[slots[2:]]], [expected_output[21:], expected_state[slots[2:]]])


def test_silu_of_extreme_inputs(backend):
    call = step_of(CONV, [1], fresh=[0], bias=False)
    call.inputs["weight"][:] = 1
    call.inputs["input"][0] = np.outer([1, -1], [0, 1e-30, 1e-6, 1, 17, 60, 80, 88, 89, 104, 1e10, 3e38]).ravel()
    np.testing.assert_allclose(call.on(backend)[0], call.on(reference)[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("factor", [0, 1e-30, 1e-4, 1e15])
def test_queries_and_keys_of_any_length_are_normalised(backend, factor):
    inputs = linear_inputs(counts=[1, 20], dtype=FLOAT32)
    inputs["query"][::2] *= factor
    inputs["key"][::3] *= factor
    check(backend, LINEAR, inputs, l2_norm=1)


def test_a_decay_of_minus_infinity_forgets_all_before_it(backend):
    call = step_of(LINEAR, [1, 20])
    call.inputs["log_decay"][[0, 8]] = -np.inf
    output, _ = call.on(backend)
    for tokens in (slice(0, 1), slice(8, 21)):
        assert_close([output[tokens]], piece(call, tokens, -1, call.inputs["state"]).on(reference)[:1])


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("delta_rule", [True, False])
def test_a_long_prefill_without_decay_does_not_drift_on_the_cpu(dtype, delta_rule):
    inputs = linear_inputs(counts=[2048], heads=(1, 1), sizes=(64, 16), dtype=dtype, delta_rule=delta_rule)
    inputs["log_decay"][:] = 0
    check(OnCpu(), LINEAR, inputs, l2_norm=1)
