"""`kvplug bench --backend trt`: the host's time for a plugin's `enqueue`, beside a bare launch through cuda-python."""

import ctypes
from typing import Any

from kvplug.cuda import driver
from kvplug.cuda.launch import loaded_function
from kvplug.cuda.plan import Launch
from kvplug.cuda.plans import planned
from kvplug.dtypes import FLOAT16
from kvplug.ops import OPS
from kvplug.ops.checks import read_attributes
from kvplug.ops.schema import Op, TensorSpec
from kvplug.testing.inputs import Inputs, attention_inputs, merge_inputs, write_inputs
from kvplug.testing.report import Report
from kvplug.trt.library import data_type, product, tensorrt
from kvplug_bench.clocks import capture_clock
from kvplug_bench.harness import Implementation, Result, measure

CALLS = 200  # in a run
BARE = "bare launch"


def benchmark_enqueue(rounds: int) -> Report:
    setting = {"tensorrt": product(), "card": driver.device_name(0)}
    steps = {
        "ReshapeAndCache": write_inputs(8, heads=8, sizes=(128, 128), dtype=FLOAT16),
        "XQAAttention": attention_inputs([300] * 8, heads=(32, 8), sizes=(128, 128), dtype=FLOAT16),
        "MergeAttention": merge_inputs(FLOAT16, 128),
    }
    with driver.on_device(0):
        results = [_time_op(OPS[name], inputs, rounds) for name, inputs in steps.items()]
    heading = "{tensorrt} on {card}. Microseconds on the host, and their ratio to one bare launch.".format(**setting)
    table = [["", "launches", BARE, "enqueue", "with new addresses"], *map(_row, results)]
    return Report({**setting, "enqueues": results}, [heading, table])


def _time_op(op: Op, inputs: Inputs, rounds: int) -> Result:
    from kvplug.trt.plugin import Node, Plugin  # it needs TensorRT

    specs = tuple(TensorSpec(array.dtype, array.shape) for array in inputs.values())
    attributes = read_attributes(op, {})
    _, plan = planned(op.name, specs, tuple(attributes.items()), driver.device_facts(0))
    plugin = Plugin(Node(op, attributes, "", "1"))
    plugin.on_shape_change([_descriptor(spec) for spec in specs], [])

    def addresses(base: int) -> tuple[list[int], list[int], int]:
        """Make up the addresses of the inputs, the outputs and the workspace."""
        read = {name: base * number for number, name in enumerate(inputs, 1)}
        written = [read[out.updates] if out.updates else base * 20 for out in op.outputs[: plugin.num_outputs]]
        return list(read.values()), written, base * 30

    def enqueues(*bases: int) -> Implementation:
        calls = [addresses(base) for base in bases] * (CALLS // len(bases))

        def run(stream: int) -> None:
            for read, written, workspace in calls:
                plugin.enqueue(None, None, read, written, workspace, stream)

        return Implementation(run, steps=CALLS)

    # "moved" has new addresses in every call. In an engine they change only when it is bound again.
    ours = {"enqueue": enqueues(2**30), "moved": enqueues(2**30, 2**31)}
    timings = measure({BARE: _bare_launches(plan.launches[-1]), **ours}, rounds, capture_clock)
    return {
        "op": op.name,
        "launches": len(plan.launches),
        "microseconds": timings.medians(1e6),
        "over_bare_launch": {name: timings.speedup(BARE, over=name) for name in ours},
    }


def _bare_launches(launch: Launch) -> Implementation:
    function = loaded_function(launch)
    launch_kernel = driver.bindings().cuLaunchKernel
    arguments = ctypes.pointer(ctypes.create_string_buffer(bytes(8 * len(launch.pointers)) + launch.constants))

    def run(stream: int) -> None:
        # Locals, so that the loop does nothing but launch.
        x, y = launch.grid
        threads = launch.threads
        shared_bytes = launch.shared_bytes
        address = ctypes.addressof(arguments)
        for _ in range(CALLS):
            (status,) = launch_kernel(function, x, y, 1, threads, 1, 1, shared_bytes, stream, address, 0)
        driver.check("cuLaunchKernel", status)

    return Implementation(run, steps=CALLS)


def _descriptor(spec: TensorSpec) -> Any:
    descriptor = tensorrt().PluginTensorDesc()
    descriptor.type = data_type(spec.dtype)
    descriptor.dims = tensorrt().Dims(spec.shape)
    return descriptor


def _row(result: Result) -> list[str]:
    times = result["microseconds"]
    ours = [f"{times[name]:.2f} ({ratio:.2f}x)" for name, ratio in result["over_bare_launch"].items()]
    return [result["op"], str(result["launches"]), f"{times[BARE]:.2f}", *ours]
