"""kvplug's kernels as contestants, and the plain copy that the ones that only move data are set beside."""

from collections.abc import Sequence
from functools import partial

import numpy as np

import kvplug.cuda
from kvplug.cuda import driver
from kvplug.cuda.memory import DeviceView, empty, uploaded
from kvplug.dtypes import FLOAT16, FLOAT32, INT8, Array
from kvplug_cli.bench.workload import BLOCK_SIZE
from kvplug_cli.gpu_bench.timing import Contestant, captured
from kvplug_cli.gpu_bench.workload import BatchWorkload


def attention(work: BatchWorkload, copies: Sequence[int]) -> Contestant:
    query = uploaded(work.batch_query)
    caches = [_repeated(cache, (max(copies) + 1) * work.batch) for cache in work.paged_caches]
    lengths = uploaded(work.seq_lens), uploaded(work.cu_seqlens_q)
    steps = [(query, *caches, uploaded(work.block_table(copy)), *lengths) for copy in copies]
    output, workspace = empty(query.shape, query.dtype), empty((kvplug.cuda.xqa_workspace_bytes(*steps[0]),), INT8)
    runs = [partial(kvplug.cuda.xqa_attention, *step, output=output, workspace=workspace) for step in steps]
    return captured(runs, output.download)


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


def _copy(source: DeviceView, target: DeviceView, stream: int = 0) -> None:
    driver.call("cuMemcpyDtoDAsync", target.address, source.address, source.nbytes, stream)


def _repeated(array: Array, times: int) -> DeviceView:
    one, whole = uploaded(array), empty((times * len(array), *array.shape[1:]), array.dtype)
    for index in range(times):
        _copy(one, whole.part(index * array.size, array.shape))
    driver.call("cuStreamSynchronize", 0)
    return whole
