"""The fused layers' kernels and plans."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emulator
from kvplug import KvplugError
from kvplug.cuda import driver
from kvplug.cuda.device import Device
from kvplug.cuda.plans import kernels_up_to, plan_call, prepare_layer
from kvplug.cuda.run import run_op
from kvplug.dtypes import FLOAT16, FLOAT32, INT8
from kvplug.ops import OPS, find_op
from kvplug.ops.fused import FUSED_OPS
from kvplug.testing.backends import OnGpu
from kvplug.testing.judge import Mismatch, assert_same
from kvplug.testing.layer_cases import LAYER_CASES, fused_reference, layer_inputs, run_layer
from support.kernel_faults import plant_fault
from support.layers import layer_calls

H100 = Device(90, 132, 50 * 2**20)
# These compile kernels that no other default test needs.
SLOW = ("bfloat16", "HybridLatentLayer: decode over int8", "DeepSeek")


def launched(backend, name):
    with emulator.profile() as launches:
        LAYER_CASES[name](backend)
    return [launch.kernel for launch in launches]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * any(word in name for word in SLOW)) for name in LAYER_CASES],
)
def test_case(cuda, name):
    LAYER_CASES[name](cuda)


@pytest.mark.parametrize("name", ["HybridLatentLayer: mixed step, float32", "LatentLayer: trees in a window"])
def test_the_latent_layers_references_are_mla_decode_over_all_keys(name):
    LAYER_CASES[name](fused_reference)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["AttentionLayer: mixed step with norms, float16", "HybridLatentLayer: mixed step"])
def test_other_cards_and_the_hopper_kernels(emulated, monkeypatch, name):
    for architecture in (80, 120):
        LAYER_CASES[name](OnGpu(emulator.CARDS[architecture]))
    monkeypatch.setenv(driver.HOPPER_SWITCH, "1")
    assert "wgmma_attention" in launched(emulated, name)


@pytest.mark.parametrize(
    "name, kernels",
    [
        ("AttentionLayer: decode, float16", "schedule prepare_layer tensor_attention"),
        ("AttentionLayer: trees", "schedule prepare_layer tensor_attention merge_splits"),
        ("SharedCacheLayer: no rotation", "schedule prepare_layer tensor_attention"),
        ("SharedCacheLayer: heads of 512", "schedule prepare_layer tensor_attention"),
        ("HybridLatentLayer: decode", "schedule prepare_layer tensor_attention merge_splits"),
        ("HybridLatentLayer: drafts", "schedule prepare_layer tensor_attention merge_splits"),
    ],
)
def test_decode_and_drafts_launch_no_prefill_kernel(emulated, name, kernels):
    assert launched(emulated, name) == kernels.split()


def test_blocks_in_any_order_give_the_same_bits(emulated):
    def run():
        return run_layer(emulated, *layer_inputs([500, 90], [1, 70], norms="qk", attributes={"rotary_size": 64}))

    with emulator.block_order(seed=1):
        shuffled = run()
    assert_same(shuffled, run())


def test_layers_leave_the_schedule_alone_and_need_their_own_reset(emulated, monkeypatch):
    def execute(op, read, written, attributes):
        before = read[-1].download()
        run_op(op, read, written, attributes)
        np.testing.assert_array_equal(read[-1].download(), before)

    case = LAYER_CASES["AttentionLayer: decode, float16"]
    case(replace(emulated, execute=execute))
    plan_launch = prepare_layer.launch
    monkeypatch.setattr(driver, "device_facts", lambda _: Device(90, 131))  # which has no cached plan
    monkeypatch.setattr(
        prepare_layer,
        "launch",
        lambda call, variant, qkv, resets, device: plan_launch(
            call, variant, qkv, [reset._replace(semaphores=0) for reset in resets], device
        ),
    )
    with pytest.raises(KvplugError, match="uninitialised"):
        case(emulated)


@pytest.mark.parametrize(
    "right, wrong, error",
    [
        ("is_first ? -partner : partner", "is_first ? partner : -partner", Mismatch),
        ("row.measure(size, side.epsilon)", "row.measure(size, p.sides[0].epsilon)", Mismatch),
        ("follow_previous_launch();", "", KvplugError),
    ],
    ids=["rotation", "norm", "wait"],
)
def test_a_mistake_in_the_kernel_would_be_noticed(emulated, monkeypatch, right, wrong, error):
    plant_fault(monkeypatch, "attention/prepare_layer.cu", right, wrong)
    with pytest.raises(error):
        LAYER_CASES["AttentionLayer: partial rotation"](emulated)


def test_an_aligned_layer_moves_16_bytes_at_a_time(emulated):
    inputs, attributes = layer_inputs([9] * 4, heads=(8, 4), norms="qk", attributes={"rotary_size": 64})
    with emulator.profile() as launches:
        run_layer(emulated, inputs, attributes)
    stores = [count for count in launches[1].instructions if count.opcode.startswith("st.") and "v4" in count.opcode]
    assert sum(count.executed for count in stores) * 32 * 16 == inputs["query"].nbytes


@pytest.mark.parametrize(
    "inputs, attributes, words",
    [
        ({}, {"rotary_size": 66}, "rotary_size is 66, but must be even and at most key_size"),
        ({}, {"rotary_size": 32}, "angle_columns is 64, but must be rotary_size, 32"),
        ({}, {"q_epsilon": 0.1}, "q_norm_size is 1, but must be key_size, 64"),
        (dict.fromkeys(("cos", "sin"), np.zeros((1, 64), FLOAT32)), {}, "angle_rows is 1, but must be tokens, 2"),
    ],
)
def test_tables_and_weights_of_the_wrong_size_are_refused(inputs, attributes, words):
    good_inputs, good_attributes = layer_inputs([9, 4], attributes={"rotary_size": 64})
    with pytest.raises(KvplugError, match=words):
        run_layer(fused_reference, good_inputs | inputs, good_attributes | attributes)


def test_the_checking_mode_names_a_bad_slot(cuda, monkeypatch):
    monkeypatch.setenv("KVPLUG_CUDA_CHECK", "1")
    inputs, attributes = layer_inputs([9, 4])
    inputs["slot_mapping"][1] = 999
    with pytest.raises(KvplugError, match=r"AttentionLayer: slot_mapping\[1\] is 999"):
        run_layer(cuda, inputs, attributes)


def test_the_fused_ops_are_no_part_of_the_opset():
    assert not FUSED_OPS.keys() & OPS.keys()
    with pytest.raises(KvplugError, match="has no op AttentionLayer"):
        find_op("AttentionLayer")


def two_sizes(most):
    return st.lists(st.integers(1, most), min_size=2, max_size=2).map(sorted)


@given(
    two_sizes(3000), two_sizes(300), two_sizes(300), st.sampled_from([FLOAT16, FLOAT32]), st.sampled_from([1, 7, 128])
)
def test_a_workspace_and_its_kernels_serve_all_smaller_steps(tokens, batch, rows, dtype, group):
    steps = (layer_calls(tokens[i], batch[i], rows[i], dtype, dtype, group) for i in range(2))
    for (op, small), (_, large) in zip(*steps, strict=True):
        plan = plan_call(op, small, H100)
        assert plan.workspace_bytes <= plan_call(op, large, H100).workspace_bytes
        assert plan.kernels <= kernels_up_to(op, large, H100)


@pytest.mark.parametrize("architecture, chained", [(89, False), (90, True), (120, True)])
def test_launches_are_chained_from_sm_90(architecture, chained):
    plans = [plan_call(op, call, Device(architecture, 100)) for op, call in layer_calls(700, 9, 9, FLOAT16, INT8)]
    assert {launch.programmatic_launch for plan in plans for launch in plan.launches} == {chained}
