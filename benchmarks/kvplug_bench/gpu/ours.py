"""kvplug's kernels as contestants, and the plain copy that the ones that only move data are set beside."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import kvplug.cuda
from kvplug.cuda import driver
from kvplug.cuda.memory import DeviceView, empty, uploaded
from kvplug.dtypes import FLOAT16, FLOAT32, INT8, Array
from kvplug_bench.cpu.workload import BLOCK_SIZE
from kvplug_bench.gpu.mla_workload import NOPE, MLADecodeWorkload, MLAPrefillWorkload
from kvplug_bench.gpu.timing import Contestant, captured
from kvplug_bench.gpu.workload import BatchWorkload


def attention(work: BatchWorkload, copies: Sequence[int]) -> Contestant:
    steps, (attend, workspace_bytes) = attention_steps(work, copies), _functions(work)
    output, workspace = empty(work.output_shape, work.activation), empty((workspace_bytes(*steps[0]),), INT8)
    return captured([partial(attend, *step, output=output, workspace=workspace) for step in steps], output.download)


def attention_steps(work: BatchWorkload, copies: Sequence[int]) -> list[tuple[DeviceView, ...]]:
    """The op's inputs, for each run."""
    query, bounds = uploaded(work.batch_query), uploaded(work.cu_seqlens_q)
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


def cache_write(work: BatchWorkload, copies: Sequence[int]) -> Contestant:
    page, row = divmod(np.arange(work.context), BLOCK_SIZE)
    slots = uploaded((work.block_table(0)[0, page] * BLOCK_SIZE + row).astype(np.int32))
    runs = {}
    for copy in set(copies):
        key, value = (uploaded(rows.astype(FLOAT16)) for rows in (work.keys, work.values))
        key_cache, value_cache = map(uploaded, work.paged_caches)
        runs[copy] = partial(kvplug.cuda.reshape_and_cache, key, key_cache, slots, value, value_cache)
    return captured([runs[copy] for copy in copies], key_cache.download)


def merge(work: BatchWorkload, copies: Sequence[int]) -> Contestant:
    runs = {}
    for copy in set(copies):
        a, b, output = (uploaded(work.batch_query) for _ in range(3))
        lse_a, lse_b, lse = (uploaded(np.zeros(a.shape[:2], FLOAT32)) for _ in range(3))
        runs[copy] = partial(kvplug.cuda.merge_attention, a, lse_a, b, lse_b, output=output, lse=lse)
    return captured([runs[copy] for copy in copies], output.download)


def device_copy(moved_bytes: int, copies: Sequence[int]) -> Contestant:
    """It reads half of the bytes, and writes the other half."""
    size = moved_bytes // 2
    pairs = {copy: (uploaded(np.ones(size, INT8)), empty((size,), INT8)) for copy in set(copies)}
    return captured([partial(_copy, *pairs[copy]) for copy in copies], pairs[0][1].download)


def _functions(work: BatchWorkload) -> list[Callable[..., Any]]:
    cuda = kvplug.cuda
    if isinstance(work, MLADecodeWorkload):
        functions: list[Callable[..., Any]] = [cuda.mla_decode, cuda.mla_decode_workspace_bytes]
        return [partial(function, **work.attributes) for function in functions]
    if isinstance(work, MLAPrefillWorkload):
        return [cuda.mla_prefill, cuda.mla_prefill_workspace_bytes]
    return [cuda.xqa_attention, cuda.xqa_workspace_bytes]


def _copy(source: DeviceView, target: DeviceView, stream: int = 0) -> None:
    driver.call("cuMemcpyDtoDAsync", target.address, source.address, source.nbytes, stream)


def _repeated(array: Array, times: int) -> DeviceView:
    one, whole = uploaded(array), empty((times * len(array), *array.shape[1:]), array.dtype)
    for index in range(times):
        _copy(one, whole.part(index * array.size, array.shape))
    driver.call("cuStreamSynchronize", 0)
    return whole
