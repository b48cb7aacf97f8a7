"""Cases for what only a GPU has: graphs, streams, workspaces, and indices that the host cannot check."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import kvplug.cuda
from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph, Stream
from kvplug.cuda.memory import DeviceView, empty
from kvplug.cuda.run import run_op, workspace_bytes
from kvplug.dtypes import FLOAT16, INT8, INT32
from kvplug.ops.schema import Op
from kvplug.testing.backends import OnGpu
from kvplug.testing.inputs import Inputs, attention_inputs, ints, mla_decode_inputs
from kvplug.testing.judge import Mismatch, assert_same, check
from kvplug.testing.recurrent_cases import CONV, LINEAR, conv_inputs, linear_inputs

OP = "XQAAttention"
REPLAYS = 200


def step(lengths: Sequence[int], counts: Sequence[int] | None = None, kv_heads: int = 2) -> Inputs:
    return attention_inputs(lengths, counts, heads=(4 * kv_heads, kv_heads), sizes=(64, 64), dtype=FLOAT16)


def _spoil(workspace: DeviceView, stream: int = 0) -> None:
    """Fill a workspace with NaN. A partial result left by an earlier run of the same inputs has the right bits."""
    driver.call("cuMemsetD8Async", workspace.address, 0xFF, workspace.nbytes, stream)


def replay_with_other_lengths(gpu: OnGpu, lengths: list[int], bounds: list[int], latent: bool = False) -> None:
    def execute(op: Op, read: Sequence[DeviceView], written: Sequence[DeviceView], given: Mapping[str, Any]) -> None:
        dirty = empty((workspace_bytes(op, read, given),), INT8)
        _spoil(dirty)
        enqueue = partial(run_op, op, read, written, given, workspace=dirty)
        read[-2].upload(ints([129, 1, 2]))
        read[-1].upload(ints([0, 1, 2, 3]))
        enqueue()
        graph = Graph(lambda stream: enqueue(stream=stream))
        read[-2].upload(ints(lengths))
        read[-1].upload(ints(bounds))
        _spoil(dirty)
        graph.launch(0)
        driver.call("cuStreamSynchronize", 0)  # before the graph and its workspace go

    indices = {"seq_lens": ints(lengths), "cu_seqlens_q": ints(bounds)}
    replaying = replace(gpu, execute=execute)
    if latent:
        inputs = mla_decode_inputs([1100] * 3, [1, 2, 1], heads=16, size=576, dtype=FLOAT16)
        check(replaying, "MLADecode", inputs | indices, latent_size=512, scale=0.07, return_lse=1)
    else:
        check(replaying, OP, step([1100] * 3, [1, 2, 1]) | indices, return_lse=1)


def long_decode(gpu: OnGpu) -> None:
    check(gpu, OP, step([2500, 700, 30], kv_heads=8))


def repeat_on_a_side_stream(gpu: OnGpu, case: Callable[[OnGpu], None] = long_decode) -> None:
    """Check that replays give the same bits. A missing fence between the splits would make some differ."""

    def execute(op: Op, read: Sequence[DeviceView], written: Sequence[DeviceView], given: Mapping[str, Any]) -> None:
        run_op(op, read, written, given)
        first = written[0].download()
        side = Stream()
        workspace = empty((workspace_bytes(op, read, given),), INT8)
        graph = Graph(lambda stream: run_op(op, read, written, given, workspace=workspace, stream=stream))
        for _ in range(REPLAYS):
            _spoil(workspace, side.handle)
            written[0].upload(0 * first, side.handle)
            graph.launch(side.handle)
            assert_same([written[0].download(side.handle)], [first])

    case(replace(gpu, execute=execute))


def spoil_one_sequence(gpu: OnGpu) -> None:
    for name, at, value in (("block_table", (1, 2), 2**30), ("block_table", (1, 0), -1), ("seq_lens", 1, 2**31 - 1)):
        inputs = step([700, 80, 20], [1, 70, 1])
        inputs[name][at] = value
        (output,) = gpu(OP, inputs)
        if not (np.isnan(output[1:71]).all() and np.isfinite(output[[0, 71]]).all()):
            raise Mismatch(f"with {value} in {name}, NaN is not in all of that sequence's rows and no others")


def recurrent_step(op: str, counts: Sequence[int], **step: Any) -> tuple[Inputs, dict[str, Any]]:
    if op == CONV:
        return conv_inputs(counts=counts, **step), {"silu": 1}
    return linear_inputs(counts=counts, **step), {"l2_norm": 1}


def replay_with_other_slots(gpu: OnGpu, op: str) -> None:
    """Capture a step that is all padding, and replay it with sequences."""
    inputs, attributes = recurrent_step(op, [1, 20, 3], snapshots=[9], padding=2)

    def execute(op: Op, read: Sequence[DeviceView], written: Sequence[DeviceView], given: Mapping[str, Any]) -> None:
        indices = {name: view for name, view in zip(inputs, read, strict=True) if view.dtype == INT32}
        for name, view in indices.items():
            view.upload(np.full_like(inputs[name], 0 if name == "cu_seqlens_q" else -1))
        run_op(op, read, written, given)
        graph = Graph(lambda stream: run_op(op, read, written, given, stream=stream))
        for name, view in indices.items():
            view.upload(inputs[name])
        graph.launch(0)
        driver.call("cuStreamSynchronize", 0)

    check(replace(gpu, execute=execute), op, inputs, **attributes)


def use_bad_state_slots(gpu: OnGpu, op: str) -> None:
    """Check that a bad read spoils its own sequence alone, and that a bad write is skipped."""
    good, attributes = recurrent_step(op, [1, 40, 2, 30, 1], padding=1)
    expected_output, expected_state = gpu(op, good | {"state": good["state"].copy()}, **attributes)
    for bad_slot in (len(good["state"]), 2**31 - 1):
        inputs = {name: array.copy() for name, array in good.items()}
        inputs["state_slot_mapping"][[20, 41, -1]] = bad_slot
        assert_same(gpu(op, inputs, **attributes), [expected_output, expected_state])

        inputs = {name: array.copy() for name, array in good.items()}
        inputs["initial_state_slots"][[1, 2]] = bad_slot
        spoilt = expected_output.copy()
        spoilt[1:43] = np.nan
        assert_same(gpu(op, inputs, **attributes)[:1], [spoilt])


def take_torch_tensors(gpu: OnGpu) -> None:
    torch = importlib.import_module("torch")
    inputs = step([300, 20])
    tensors = {name: torch.from_numpy(array).to(f"cuda:{gpu.ordinal}") for name, array in inputs.items()}
    output = torch.zeros_like(tensors["query"])
    expected = gpu(OP, inputs)
    kvplug.cuda.xqa_attention(**tensors, output=output, stream=torch.cuda.current_stream())
    assert_same([output.cpu().numpy()], expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        workspace = torch.empty(kvplug.cuda.xqa_workspace_bytes(**tensors), dtype=torch.uint8, device=output.device)
        kvplug.cuda.xqa_attention(**tensors, output=output, workspace=workspace, stream=torch.cuda.current_stream())
    output.zero_()
    graph.replay()
    assert_same([output.cpu().numpy()], expected)


GPU_CASES: dict[str, Callable[[OnGpu], None]] = {
    "CUDA: a graph replayed with longer sequences": partial(
        replay_with_other_lengths, lengths=[1100, 0, 700], bounds=[0, 1, 1, 2]
    ),
    "CUDA: a graph replayed with a prefill": partial(
        replay_with_other_lengths, lengths=[0, 1000, 0], bounds=[0, 0, 4, 4]
    ),
    "CUDA: a graph of MLADecode replayed with longer sequences": partial(
        replay_with_other_lengths, lengths=[1100, 0, 700], bounds=[0, 1, 1, 2], latent=True
    ),
    "CUDA: the same bits every time": repeat_on_a_side_stream,
    "CUDA: bad indices": spoil_one_sequence,
    **{f"CUDA: {op} replayed with other slots": partial(replay_with_other_slots, op=op) for op in (CONV, LINEAR)},
    **{f"CUDA: {op} with bad slots": partial(use_bad_state_slots, op=op) for op in (CONV, LINEAR)},
}
TORCH_CASES: dict[str, Callable[[OnGpu], None]] = {"CUDA: torch tensors in a torch graph": take_torch_tensors}
