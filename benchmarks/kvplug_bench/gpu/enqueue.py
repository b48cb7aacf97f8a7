"""The host's time for a TensorRT plugin's `enqueue`, beside a bare launch through cuda-python."""

import ctypes
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph
from kvplug.cuda.launch import loaded_function
from kvplug.cuda.plans import planned
from kvplug.dtypes import FLOAT16
from kvplug.ops import OPS
from kvplug.ops.checks import read_attributes
from kvplug.ops.schema import Op, TensorSpec
from kvplug.testing.inputs import Inputs, attention_inputs, merge_inputs, write_inputs
from kvplug.trt.library import data_type, tensorrt

CALLS = 200  # in a round
Calls = Callable[[int], None]


@dataclass(frozen=True)
class EnqueueTime:
    op: str
    launches: int
    # Medians. "moved" has new addresses in every call; in an engine they change only when it is bound anew.
    microseconds: dict[str, float]
    # The medians of the rounds' ratios to one bare launch.
    over_bare_launch: dict[str, float]


def enqueue_times(rounds: int) -> Iterator[EnqueueTime]:
    steps = {
        "ReshapeAndCache": write_inputs(8, heads=8, sizes=(128, 128), dtype=FLOAT16),
        "XQAAttention": attention_inputs([300] * 8, heads=(32, 8), sizes=(128, 128), dtype=FLOAT16),
        "MergeAttention": merge_inputs(FLOAT16, 128),
    }
    with driver.on_device(0):
        for name, inputs in steps.items():
            launches, field = _contestants(OPS[name], inputs)
            seconds = np.array([[_captured_seconds(calls) for calls in field.values()] for _ in range(rounds)]).T
            times = dict(zip(field, seconds / CALLS, strict=True))
            ratios = {key: float(np.median(times[key] / times["bare launch"])) for key in ("enqueue", "moved")}
            yield EnqueueTime(
                name, launches, {key: float(np.median(each)) * 1e6 for key, each in times.items()}, ratios
            )


def _contestants(op: Op, inputs: Inputs) -> tuple[int, dict[str, Calls]]:
    from kvplug.trt.plugin import Node, Plugin

    specs, attributes = (
        tuple(TensorSpec(array.dtype, array.shape) for array in inputs.values()),
        read_attributes(op, {}),
    )
    _, plan = planned(op.name, specs, tuple(attributes.items()), driver.device_facts(0))
    plugin, names, launch = Plugin(Node(op, attributes, "", "1")), list(inputs), plan.launches[-1]
    plugin.on_shape_change([*map(_described, specs)], [])

    def addresses(base: int) -> tuple[list[int], list[int], int]:
        read = [base * (index + 1) for index in range(len(names))]
        outputs = op.outputs[: plugin.num_outputs]
        return read, [read[names.index(out.updates)] if out.updates else base * 20 for out in outputs], base * 30

    def enqueues(*bases: int) -> Calls:
        turns = [addresses(base) for base in bases] * (CALLS // len(bases))

        def calls(stream: int) -> None:
            for read, written, workspace in turns:
                plugin.enqueue(None, None, read, written, workspace, stream)

        return calls

    function, launch_kernel = loaded_function(launch), driver.bindings().cuLaunchKernel
    arguments = ctypes.pointer(ctypes.create_string_buffer(bytes(8 * len(launch.pointers)) + launch.constants))

    def bare(stream: int) -> None:
        (x, y), threads, shared_bytes, address = (
            launch.grid,
            launch.threads,
            launch.shared_bytes,
            ctypes.addressof(arguments),
        )
        for _ in range(CALLS):
            (status,) = launch_kernel(function, x, y, 1, threads, 1, 1, shared_bytes, stream, address, 0)
        driver.check("cuLaunchKernel", status)

    return len(plan.launches), {"bare launch": bare, "enqueue": enqueues(2**30), "moved": enqueues(2**30, 2**31)}


def _captured_seconds(calls: Calls) -> float:
    """Into a graph that never runs, so that no kernel's time counts, and no address need be real."""
    seconds = []

    def timed(stream: int) -> None:
        start = time.perf_counter()
        calls(stream)
        seconds.append(time.perf_counter() - start)

    Graph(timed)
    return seconds[0]


def _described(spec: TensorSpec) -> Any:
    described = tensorrt().PluginTensorDesc()
    described.type, described.dims = data_type(spec.dtype), tensorrt().Dims(spec.shape)
    return described
