"""kvplug's CUDA kernels. Each implementation is a CUDA graph, with a step for each entry of `copies`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import kvplug.cuda
from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph
from kvplug.cuda.memory import DeviceView, empty, uploaded
from kvplug.dtypes import FLOAT16, FLOAT32, INT8, Array
from kvplug_bench.gpu.mla_workload import NOPE, MLAPrefillWorkload
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.harness import Implementation
from kvplug_bench.workload import BLOCK_SIZE

# Each attention op, and the size of its workspace.
FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., int]]] = {
    "XQAAttention": (kvplug.cuda.xqa_attention, kvplug.cuda.xqa_workspace_bytes),
    "MLADecode": (kvplug.cuda.mla_decode, kvplug.cuda.mla_decode_workspace_bytes),
    "MLAPrefill": (kvplug.cuda.mla_prefill, kvplug.cuda.mla_prefill_workspace_bytes),
}


def captured(steps: Sequence[Callable[..., object]], output: Callable[[], Array]) -> Implementation:
    """Capture the steps, which take the keyword `stream`, in a graph that steps on the default stream."""
    steps[0](stream=0)  # compiles and loads, which a capture must not
    graph = Graph(lambda stream: [step(stream=stream) for step in steps])
    return Implementation(partial(graph.launch, 0), output, len(steps))


def attention(work: GpuWorkload, copies: Sequence[int]) -> Implementation:
    attend, workspace_bytes = FUNCTIONS[work.variant.op]
    steps = attention_steps(work, copies)
    output = empty(work.output_shape, work.activation)
    workspace = empty((workspace_bytes(*steps[0], **work.attributes),), INT8)
    launches = [partial(attend, *step, output=output, workspace=workspace, **work.attributes) for step in steps]
    return captured(launches, output.download)


def attention_steps(work: GpuWorkload, copies: Sequence[int]) -> list[tuple[DeviceView, ...]]:
    """Upload the op's inputs, and return those of each step."""
    query = uploaded(work.batch_query)
    bounds = uploaded(work.cu_seqlens_q)
    caches = [_repeated(cache, (max(copies) + 1) * work.batch) for cache in work.paged_caches]
    tables = {copy: uploaded(work.block_table(copy)) for copy in set(copies)}
    if isinstance(work, MLAPrefillWorkload):
        packed = [np.ascontiguousarray(rows, work.activation) for rows in (work.keys[..., :NOPE], work.values)]
        steps = {
            copy: (query, *(_repeated(rows, work.batch) for rows in packed), *caches, table, bounds, bounds)
            for copy, table in tables.items()
        }
    else:
        steps = {copy: (query, *caches, table, uploaded(work.seq_lens), bounds) for copy, table in tables.items()}
    return [steps[copy] for copy in copies]


def cache_write(work: GpuWorkload, copies: Sequence[int]) -> Implementation:
    page, row = divmod(np.arange(work.context), BLOCK_SIZE)
    slots = uploaded((work.block_table(0)[0, page] * BLOCK_SIZE + row).astype(np.int32))
    steps = {}
    for copy in set(copies):
        key, value = (uploaded(rows.astype(FLOAT16)) for rows in (work.keys, work.values))
        key_cache, value_cache = map(uploaded, work.paged_caches)
        steps[copy] = partial(kvplug.cuda.reshape_and_cache, key, key_cache, slots, value, value_cache)
    return captured([steps[copy] for copy in copies], key_cache.download)


def merge(work: GpuWorkload, copies: Sequence[int]) -> Implementation:
    steps = {}
    for copy in set(copies):
        a, b, output = (uploaded(work.batch_query) for _ in range(3))
        lse_a, lse_b, lse = (uploaded(np.zeros(a.shape[:2], FLOAT32)) for _ in range(3))
        steps[copy] = partial(kvplug.cuda.merge_attention, a, lse_a, b, lse_b, output=output, lse=lse)
    return captured([steps[copy] for copy in copies], output.download)


def copy_async(source: DeviceView, target: DeviceView, stream: int = 0) -> None:
    driver.call("cuMemcpyDtoDAsync", target.address, source.address, source.nbytes, stream)


def _repeated(array: Array, times: int) -> DeviceView:
    one = uploaded(array)
    whole = empty((times * len(array), *array.shape[1:]), array.dtype)
    for index in range(times):
        copy_async(one, whole.part(index * array.size, array.shape))
    driver.call("cuStreamSynchronize", 0)
    return whole
