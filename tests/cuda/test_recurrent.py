"""The recurrent ops' kernels: what they read and launch, bad indices, and their hosts."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import emulator
import kvplug.cuda
from kvplug import KvplugError
from kvplug.cuda.device import ARCHITECTURES, Device
from kvplug.cuda.launch import CacheCopyWarning
from kvplug.cuda.memory import empty
from kvplug.cuda.plans import kernels_up_to, plan_call
from kvplug.cuda.run import run_op
from kvplug.dtypes import BFLOAT16, FLOAT16, FLOAT32
from kvplug.testing.backends import OnGpu, reference
from kvplug.testing.gpu_cases import recurrent_step
from kvplug.testing.inputs import ints
from kvplug.testing.judge import Mismatch, assert_close, assert_same, check
from kvplug.testing.on_engine import run_on_engine
from kvplug.testing.on_provider import run_on_provider
from kvplug.testing.recurrent_cases import CONV, LINEAR, RECURRENT_CASES, conv_inputs, linear_inputs
from kvplug.trt.cache_guard import updating_in_place
from support.cuda_provider import cuda_provider
from support.device import foreign
from support.kernel_faults import plant_fault
from support.recurrent_calls import conv_call, linear_call, recurrent_calls

H100 = Device(90, 132)
QWEN = {"heads": (2, 4), "sizes": (128, 128), "dtype": BFLOAT16}
both_ops = pytest.mark.parametrize("op", [CONV, LINEAR])


def profiled(emulated, op, inputs, **attributes):
    """Check a call, and return its launches and the bytes that they read and wrote of the pool, in sectors."""
    pools = []

    def execute(schema, read, written, given):
        pools.append(written[1].address)
        run_op(schema, read, written, given)

    with emulator.profile() as launches:
        check(replace(emulated, execute=execute), op, inputs, **attributes)
    sides = [[launch.loads for launch in launches], [launch.stores for launch in launches]]
    return launches, *(sum(each[pools[0]].sector_bytes for each in side if pools[0] in each) for side in sides)


@pytest.mark.parametrize("op, shape", [(CONV, {"channels": 1024}), (LINEAR, QWEN)], ids=[CONV, LINEAR])
@pytest.mark.parametrize("counts", [[1, 1, 1], [50, 1, 3]], ids=["decode", "mixed step"])
def test_a_step_reads_and_writes_each_state_once(emulated, op, shape, counts):
    inputs, attributes = recurrent_step(op, counts, fresh=[1], **shape)
    launches, read, written = profiled(emulated, op, inputs, **attributes)
    assert (read, written) == (2 * inputs["state"][0].nbytes, 3 * inputs["state"][0].nbytes)
    assert len(launches) == (2 if op == LINEAR and max(counts) > 1 else 1)


def test_a_prefill_runs_on_tensor_cores_without_bank_conflicts(emulated):
    inputs = linear_inputs(counts=[128], **QWEN)
    (_, chunked), *_ = profiled(emulated, LINEAR, inputs, l2_norm=1)
    # Three products with the state, each of two terms, and a quarter more within the chunks.
    assert 2 <= chunked.tensor_flops / (3 * 2 * inputs["value"].size * 128) <= 2.5
    assert sum(count.bank_conflicts for count in chunked.instructions) == 0


@both_ops
def test_the_order_of_blocks_and_warps_changes_no_bit(emulated, op):
    def run():
        inputs, attributes = recurrent_step(op, [90, 1, 40], snapshots=[33], in_place={2: 120})
        return emulated(op, inputs, **attributes)

    with emulator.block_order(seed=1):
        shuffled = run()
    assert_same(shuffled, run())


@both_ops
@pytest.mark.parametrize(
    "bounds, good_rows",
    [([0, 20, 5, 41], 20), ([0, 20, 21, 2**31 - 1], 21), ([0, -(2**31), 21, 41], 0), ([3, 20, 21, 41], 0)],
)
def test_rows_from_a_bad_bound_on_are_nan(cuda, op, bounds, good_rows):
    inputs, attributes = recurrent_step(op, [20, 1, 20])
    expected, _ = reference(op, inputs, **attributes)
    output, _ = cuda(op, inputs | {"cu_seqlens_q": ints(bounds)}, **attributes)
    assert_close([output[:good_rows]], [expected[:good_rows]])
    assert np.isnan(output[good_rows:]).all()


@both_ops
def test_a_slot_that_a_sequence_writes_twice_changes_no_other(cuda, op):
    inputs, attributes = recurrent_step(op, [12, 3])
    expected_output, expected_state = reference(op, inputs, **attributes)
    own = inputs["state_slot_mapping"][11]
    inputs["state_slot_mapping"][[2, 7]] = own
    output, state = cuda(op, inputs, **attributes)
    other = inputs["state_slot_mapping"][-1]
    assert_close([output, state[other]], [expected_output, expected_state[other]])
    assert np.isnan(np.delete(state, [own, other], axis=0)).all()


@both_ops
def test_slots_past_32_bits_of_elements(emulated, op):
    inputs, attributes = recurrent_step(op, [1, 30])
    expected_output, expected_state = reference(op, inputs, **attributes)
    used = inputs["state"]
    first = 2**31 // used[0].size + 1
    inputs["state"] = np.zeros((first + len(used), *used.shape[1:]), FLOAT32)
    inputs["state"][first:] = used
    written = inputs["initial_state_slots"].copy()
    for name in ("initial_state_slots", "state_slot_mapping"):
        inputs[name][inputs[name] >= 0] += first
    output, state = emulated(op, inputs, **attributes)
    assert_close([output, state[first + written]], [expected_output, expected_state[written]])


@pytest.mark.parametrize(
    "case, source, file, right, wrong, error",
    [
        (
            f"{CONV}: a slot that is written early",
            "causal_conv.cu",
            "causal_conv.cu",
            "(is_first ||",
            "(true ||",
            KvplugError,
        ),
        (f"{LINEAR}: snapshots", "linear_prefill.cu", "chunk.cuh", "float32> ? 3 : 2", "float32> ? 3 : 1", Mismatch),
    ],
    ids=["a race for the slot", "one term too few"],
)
def test_a_mistake_in_a_kernel_would_be_noticed(emulated, monkeypatch, case, source, file, right, wrong, error):
    plant_fault(monkeypatch, f"recurrent/{source}", right, wrong, f"recurrent/{file}")
    with pytest.raises(error):
        RECURRENT_CASES[case](emulated)


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", [80, 120])
@pytest.mark.parametrize("name", [name for name in RECURRENT_CASES if "float32" in name])
def test_cards_with_less_shared_memory(emulated, architecture, name):
    RECURRENT_CASES[name](OnGpu(emulator.CARDS[architecture]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_a_long_prefill_without_decay_does_not_drift(cuda, dtype):
    inputs = linear_inputs(counts=[4096], heads=(1, 1), sizes=(128, 16), dtype=dtype)
    inputs["log_decay"][:] = 0
    check(cuda, LINEAR, inputs, l2_norm=1)


@pytest.mark.parametrize(
    "op, function",
    [(CONV, kvplug.cuda.causal_conv1d), (LINEAR, kvplug.cuda.gated_linear_attention)],
    ids=[CONV, LINEAR],
)
def test_the_functions_write_in_place_and_can_name_a_bad_slot(cuda, op, function):
    inputs, attributes = recurrent_step(op, [1, 20])
    expected_output, expected_state = reference(op, inputs, **attributes)
    arrays = foreign(inputs | {"output": np.ones_like(expected_output)})
    function(**arrays, **attributes)
    written = inputs["initial_state_slots"]
    assert_close([arrays["output"].get(), arrays["state"].get()[written]], [expected_output, expected_state[written]])

    inputs["state_slot_mapping"][5] = inputs["state_slot_mapping"][0]
    with pytest.raises(KvplugError, match=f"{op}: state_slot_mapping holds slot . twice"):
        function(**arrays | foreign(inputs), check=True, **attributes)


HOSTED = [f"{CONV}: mixed step, float16", f"{LINEAR}: mixed step, float16", f"{LINEAR}: Mamba-2"]


@pytest.mark.parametrize("name", HOSTED)
def test_the_plugin_writes_the_pool_itself(stand_in, name):
    def execute(op, read, written, attributes):
        with updating_in_place(written[1:]):
            run_on_engine(op, read, written, attributes)

    RECURRENT_CASES[name](replace(stand_in, execute=execute))


def test_an_engine_that_copies_a_pool_is_right_and_is_found_out(stand_in):
    def execute(op, read, written, attributes):
        elsewhere = empty(written[1].shape, FLOAT32)
        with pytest.raises(KvplugError, match="copies a whole cache"), updating_in_place(written[1:]):
            run_on_engine(op, read, [written[0], elsewhere], attributes)
        written[1].upload(elsewhere.download())

    with pytest.warns(CacheCopyWarning):
        check(replace(stand_in, execute=execute), CONV, conv_inputs(counts=[3, 1]))


@pytest.mark.parametrize("name", HOSTED)
def test_the_cuda_provider(cuda, monkeypatch, name):
    with cuda_provider(monkeypatch):
        RECURRENT_CASES[name](replace(cuda, execute=run_on_provider))


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_the_largest_call_has_the_kernels_of_every_smaller_one_and_each_fits_its_card(dtype):
    for architecture, step in product(ARCHITECTURES, [(0, 0), (1, 1), (9, 1), (64, 64), (40, 8), (64, 3)]):
        device = Device(architecture, 50)
        for (op, call), (_, largest) in zip(recurrent_calls(*step, dtype), recurrent_calls(64, 64, dtype), strict=True):
            plan = plan_call(op, call, device)
            assert plan.kernels <= kernels_up_to(op, largest, Device(architecture))
            assert all(launch.shared_bytes <= device.shared_bytes(1) for launch in plan.launches)


def test_the_convolution_of_one_prefill_fills_the_card():
    (launch,) = plan_call(*conv_call(2048, 1, BFLOAT16), H100).launches
    assert math.prod(launch.grid) / 2 >= 8 * H100.multiprocessors  # the other half is for the padding


@pytest.mark.parametrize(
    "call, words",
    [
        (conv_call(1, 1, FLOAT16, dilation=43), "history is 129, but on a GPU it can be at most 128"),
        (linear_call(1, 1, FLOAT16, heads=(1, 2**15)), "value_heads is 32768, but on a GPU it can be at most 32767"),
    ],
)
def test_sizes_past_the_kernels_limits_are_refused(call, words):
    with pytest.raises(KvplugError, match=words):
        plan_call(*call, H100)
