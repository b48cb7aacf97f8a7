"""kvplug's CUDA kernels. Each implementation is a CUDA graph that takes a step over each copy of the data."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import kvplug.cuda
from kvplug.cuda import driver
from kvplug.cuda.device import Device
from kvplug.cuda.graphs import Graph
from kvplug.cuda.launch import PreparedPlan
from kvplug.cuda.memory import DeviceView, empty, uploaded
from kvplug.cuda.plan import WORKSPACE
from kvplug.cuda.plans import planned
from kvplug.dtypes import FLOAT16, FLOAT32, INT8, Array
from kvplug.ops.schema import TensorSpec
from kvplug_bench.gpu.mla_workload import NOPE, MLAPrefillWorkload
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.harness import Implementation
from kvplug_bench.workload import shuffled_blocks

MIN_STEPS = 4  # in a CUDA graph


def rotation(copies: int) -> list[int]:
    """Return the copy of the data that each step of a graph takes."""
    return list(range(copies)) * -(-MIN_STEPS // copies)


def captured(steps: Sequence[Callable[..., object]], output: Callable[[], Array]) -> Implementation:
    """Capture a step for each copy in a graph that runs on the default stream. A step takes the keyword `stream`."""
    steps[0](stream=0)  # compiles and loads, which a capture must not
    order = rotation(len(steps))
    graph = Graph(lambda stream: [steps[copy](stream=stream) for copy in order])
    return Implementation(partial(graph.launch, 0), output, len(order))


def attention_inputs(work: GpuWorkload, copies: int) -> list[tuple[DeviceView, ...]]:
    """Upload the op's inputs, and return those of each copy."""
    query = uploaded(work.batch_query)
    bounds = uploaded(work.cu_seqlens_q)
    caches = [repeated(cache, copies * work.batch) for cache in work.paged_caches]
    tables = [uploaded(work.block_table(copy)) for copy in range(copies)]
    if not isinstance(work, MLAPrefillWorkload):
        return [(query, *caches, table, uploaded(work.seq_lens), bounds) for table in tables]
    packed = [np.ascontiguousarray(rows, work.activation) for rows in (work.keys[..., :NOPE], work.values)]
    return [
        (query, *(repeated(rows, work.batch) for rows in packed), *caches, table, bounds, bounds) for table in tables
    ]


def attention(
    work: GpuWorkload, inputs: Sequence[Sequence[DeviceView]], output: DeviceView, device: Device
) -> Implementation:
    """Return the workload's op over `attention_inputs`, with the kernels and tiles that are planned for `device`."""
    specs = tuple(TensorSpec(view.dtype, view.shape) for view in inputs[0])
    call, plan = planned(work.variant.op, specs, tuple(work.attributes.items()), device)
    prepared = PreparedPlan(plan, [*call.inputs, "output", WORKSPACE])
    workspace = empty((plan.workspace_bytes,), INT8)

    def launch(views: Sequence[DeviceView], stream: int) -> None:
        prepared.launch([view.address for view in (*views, output, workspace)], stream)

    return captured([partial(launch, views) for views in inputs], output.download)


def cache_write(work: GpuWorkload, copies: int) -> Implementation:
    slots = uploaded(shuffled_blocks(work.context)[1].ravel())
    steps = []
    for _ in range(copies):
        key, value = (uploaded(rows.astype(FLOAT16)) for rows in (work.keys, work.values))
        key_cache, value_cache = map(uploaded, work.paged_caches)
        steps.append(partial(kvplug.cuda.reshape_and_cache, key, key_cache, slots, value, value_cache))
    return captured(steps, key_cache.download)


def merge(work: GpuWorkload, copies: int) -> Implementation:
    steps = []
    for _ in range(copies):
        a, b, output = (uploaded(work.batch_query) for _ in range(3))
        lse_a, lse_b, lse = (uploaded(np.zeros(a.shape[:2], FLOAT32)) for _ in range(3))
        steps.append(partial(kvplug.cuda.merge_attention, a, lse_a, b, lse_b, output=output, lse=lse))
    return captured(steps, output.download)


def copy_async(source: DeviceView, target: DeviceView, stream: int = 0) -> None:
    driver.call("cuMemcpyDtoDAsync", target.address, source.address, source.nbytes, stream)


def repeated(array: Array, times: int) -> DeviceView:
    """Upload an array once, and return this many copies of it, joined along the first axis."""
    one = uploaded(array)
    whole = empty((times * len(array), *array.shape[1:]), array.dtype)
    for index in range(times):
        copy_async(one, whole.part(index * array.size, array.shape))
    driver.call("cuStreamSynchronize", 0)
    return whole
