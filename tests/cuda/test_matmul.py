"""The kernels that read weights in their stored form: their values, what they read, and their plans."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import emulator
from kvplug import KvplugError
from kvplug.cuda import driver
from kvplug.cuda.device import Device
from kvplug.cuda.graphs import Graph
from kvplug.cuda.memory import empty
from kvplug.cuda.plans import kernels_up_to, plan_call
from kvplug.cuda.run import run_op, workspace_bytes
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8
from kvplug.ops.fused.matrices import INT4, QUANTISED_TYPES, UINT4
from kvplug.testing.judge import assert_same
from kvplug.testing.layer_cases import fused_reference
from kvplug.testing.matmul_cases import MATMUL_CASES, check_product, expert_arguments, matmul_arguments
from support.weights import expert_call, matmul_call, weight_calls

H100 = Device(90, 132)
ACTIVATIONS = (FLOAT16, BFLOAT16, FLOAT32)


@pytest.mark.parametrize("name", MATMUL_CASES)
def test_case(cuda, name):
    MATMUL_CASES[name](cuda)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype, weight", list(product(ACTIVATIONS, QUANTISED_TYPES)), ids=str)
def test_every_quantised_type_in_both_layouts_on_the_oldest_card(emulated, dtype, weight):
    oldest = replace(emulated, ordinal=emulator.CARDS[80])
    for transposed, inputs in product((False, True), (104, 99)):
        form = {"dtype": dtype, "transposed": transposed, "zero_points": weight != FLOAT8, "block_size": 48}
        check_product(oldest, "WeightMatMul", *matmul_arguments(5, inputs, [72], [weight], **form))


def profiled(emulated, op, arguments):
    """Check a call, and return its launches and the bytes that they fetched of the matrix's parts, in sectors."""
    addresses = []

    def execute(schema, read, written, given):
        addresses.extend(view.address for view in read[-3:])
        run_op(schema, read, written, given)

    with emulator.profile() as launches:
        check_product(replace(emulated, execute=execute), op, *arguments)
    loads = [traffic for launch in launches for base, traffic in launch.loads.items() if base in addresses]
    return launches, sum(traffic.sector_bytes for traffic in loads)


def stored_bytes(arguments):
    return sum(array.nbytes for array in list(arguments[0].values())[-3:])


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize(
    "form",
    [
        {"weight": INT4},
        {"weight": FLOAT8, "block_size": 0},
        {"weight": BFLOAT16, "dtype": BFLOAT16},
        pytest.param({"weight": INT8}, marks=pytest.mark.exhaustive),
        pytest.param({"weight": BFLOAT16, "dtype": FLOAT32}, marks=pytest.mark.exhaustive),
        pytest.param({"weight": UINT4, "block_size": 64, "zero_points": True}, marks=pytest.mark.exhaustive),
    ],
    ids=lambda form: "-".join(map(str, form.values())),
)
def test_a_decode_step_reads_the_weights_of_the_chosen_experts_once(emulated, tokens, form):
    arguments = expert_arguments(tokens, 512, 128, experts=16, **form)
    chosen = len(np.unique(arguments[0]["chosen"]))
    _, read = profiled(emulated, "ExpertMatMul", arguments)
    assert chosen <= 8
    assert 0.99 <= read / (stored_bytes(arguments) * chosen / 16) <= 1.1


def test_a_prefill_reads_a_weight_once_for_dozens_of_tokens_on_tensor_cores(emulated):
    tokens, top_k, experts, inputs, outputs = 1200, 2, 4, 32, 768
    arguments = expert_arguments(tokens, inputs, outputs, experts=experts, top_k=top_k)
    (_, multiplied), read = profiled(emulated, "ExpertMatMul", arguments)
    assert tokens * top_k / experts / (read / stored_bytes(arguments)) >= 40
    assert 1 <= multiplied.tensor_flops / (2 * tokens * top_k * inputs * outputs) <= 1.1


def test_the_order_of_blocks_and_warps_changes_no_bit(emulated):
    inputs, attributes = expert_arguments(70)
    expected = emulated("ExpertMatMul", inputs, **attributes)
    with emulator.block_order(seed=1):
        assert_same(emulated("ExpertMatMul", inputs, **attributes), expected)


def test_a_graph_follows_the_choices_of_each_replay(cuda):
    inputs, attributes = expert_arguments(2, 2048, 16)

    def execute(op, read, written, given):
        workspace = empty((workspace_bytes(op, read, given),), INT8)
        read[1].upload(0 * inputs["chosen"])
        run_op(op, read, written, given, workspace=workspace)
        graph = Graph(lambda stream: run_op(op, read, written, given, workspace=workspace, stream=stream))
        assert not graph.uses_host()
        read[1].upload(inputs["chosen"])
        driver.call("cuMemsetD8Async", workspace.address, 0xFF, workspace.nbytes, 0)
        graph.launch(0)
        driver.call("cuStreamSynchronize", 0)

    check_product(replace(cuda, execute=execute), "ExpertMatMul", inputs, attributes)


@pytest.mark.parametrize(
    "op, call",
    [
        expert_call(1, BFLOAT16, 2048, 2816, INT4),  # DeepSeek-V2-Lite
        expert_call(1, BFLOAT16, 1408, 2048, INT4),
        expert_call(1, BFLOAT16, 768, 2048, INT4, experts=128, top_k=8),  # Qwen3-30B-A3B
        expert_call(1, BFLOAT16, 14336, 4096, INT4, experts=8, top_k=2),  # Mixtral
        expert_call(1, BFLOAT16, 8192, 5120, INT4, experts=16, top_k=1),
        matmul_call(1, BFLOAT16, 14336, [4096], [INT4]),
        matmul_call(64, BFLOAT16, 4096, [4096], [INT4]),
    ],
)
def test_decode_has_a_block_for_every_multiprocessor(op, call):
    (launch,) = [launch for launch in plan_call(op, call, H100).launches if launch.kernel.name == "weight_matmul"]
    assert math.prod(launch.grid) >= H100.multiprocessors


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_the_largest_call_has_the_workspace_and_the_kernels_of_every_smaller_one(dtype):
    counts = [1, 2, 8, 9, 32, 33, 43, 64, 171, 700, 2048]
    calls = {tokens: weight_calls(tokens, dtype) for tokens in counts}
    for fewer, more in product(counts, counts):
        for (op, small), (_, large) in zip(calls[fewer], calls[more], strict=True) if fewer <= more else ():
            plan = plan_call(op, small, H100)
            assert plan.workspace_bytes <= plan_call(op, large, H100).workspace_bytes
            assert plan.kernels <= kernels_up_to(op, large, Device(90))


def test_no_tokens_launch_nothing():
    assert not any(plan_call(op, call, H100).launches for op, call in weight_calls(0, FLOAT16))


@pytest.mark.parametrize(
    "changed, attributes, words",
    [
        ({"weights_0": np.zeros(5, INT8)}, {}, "weights_0 has 5 elements, but the matrix needs 5760"),
        ({}, {"block_size_0": 16}, "scales_0 has 360 elements, but the matrix needs 720"),
        ({}, {"has_zero_points": 1}, "zero_points_0 has 1 elements, but the matrix needs 180"),
        ({}, {"type_0": None}, "must be int8 if type_0 is given"),
        ({"weights_0": np.zeros(11520, BFLOAT16)}, {"type_0": None}, "under float16 it must be that"),
    ],
)
def test_parts_that_do_not_fit_the_matrix_are_refused(changed, attributes, words):
    inputs, given = matmul_arguments(1)
    with pytest.raises(KvplugError, match=f"WeightMatMul: .*{words}"):
        fused_reference("WeightMatMul", inputs | changed, **given | attributes)
