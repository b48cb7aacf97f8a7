"""The GPU benchmark's measurements: which implementations meet on each workload."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from kvplug.cuda import driver
from kvplug.cuda.memory import empty
from kvplug.cuda.plans.hopper import hopper_tiles
from kvplug.dtypes import FLOAT16
from kvplug.errors import KvplugError
from kvplug.testing.gpu_suite import why_no_torch
from kvplug.testing.selftest import ORDINAL
from kvplug_bench.clocks import cuda_clock
from kvplug_bench.gpu import layer, matmul, ours
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.harness import OURS, Implementation, Result, measure
from kvplug_bench.peers import gpu

WITHOUT_HOPPER = "kvplug, Hopper off"
UNFUSED = "stored ops, no RoPE"
CUBLAS = "cuBLAS, bfloat16"
MAX_COPIES = 512


def benchmarks(
    works: Sequence[GpuWorkload], rounds: int, matmuls: Sequence[matmul.MatmulWorkload] = ()
) -> dict[str, Callable[[], Result]]:
    """Return a function that times each workload, by title, and more for whole layers and the ops that move data."""
    plain = [work for work in works if type(work) is GpuWorkload]
    last = plain[-1]
    return {
        **{work.title: partial(_attention, work, rounds) for work in works},
        **{f"layer, {work.title}": partial(_layer, work, rounds) for work in plain if work.cache == FLOAT16},
        f"ReshapeAndCache for {last.title}": partial(_copying, ours.cache_write, last, 2 * last.cache_bytes, rounds),
        f"MergeAttention for {last.title}": partial(_copying, ours.merge, last, 3 * last.batch_query.nbytes, rounds),
        **{work.title: partial(_matmul, work, rounds) for work in matmuls},
    }


def copies_for(nbytes: int) -> int:
    """Return how many copies of the data a graph goes through, so that each has left L2 when it comes round again."""
    return min(-(-4 * driver.device_attribute(ORDINAL, "L2_CACHE_SIZE") // nbytes), MAX_COPIES)


@cache  # so that a report can still be made after a fault
def peak_gigabytes_per_second() -> float:
    """Return the memory's bandwidth, from its clock and width at two transfers a cycle."""
    kilohertz = driver.device_attribute(ORDINAL, "MEMORY_CLOCK_RATE")
    return 2 * kilohertz * driver.device_attribute(ORDINAL, "GLOBAL_MEMORY_BUS_WIDTH") / 8e6


def _copying(
    create: Callable[[GpuWorkload, int], Implementation], work: GpuWorkload, moved_bytes: int, rounds: int
) -> Result:
    copies = copies_for(moved_bytes)
    timed = {OURS: create(work, copies), "device copy": gpu.device_copy(moved_bytes, copies)}
    return _time(timed, rounds, moved_bytes, flops=0, not_timed={})


def _layer(work: GpuWorkload, rounds: int) -> Result:
    layers = copies_for(work.cache_bytes)
    timed = {OURS: layer.fused(work, layers), UNFUSED: layer.unfused(work, layers)}
    for implementation in timed.values():
        implementation.run()
        work.check(implementation.output().astype(np.float32))
    return _time(timed, rounds, work.moved_bytes, work.flops, not_timed={})


def _matmul(work: matmul.MatmulWorkload, rounds: int) -> Result:
    copies = copies_for(work.moved_bytes)
    timed = {OURS: matmul.ours(work, copies)}
    timed[OURS].run()
    work.check(timed[OURS].output())
    if reason := why_no_torch():
        return _time(timed, rounds, work.moved_bytes, work.flops, not_timed={CUBLAS: reason})
    return _time(timed | {CUBLAS: matmul.cublas(work, copies)}, rounds, work.moved_bytes, work.flops, not_timed={})


def _attention(work: GpuWorkload, rounds: int) -> Result:
    copies = copies_for(work.cache_bytes)
    inputs = ours.attention_inputs(work, copies)
    device = driver.device_facts(ORDINAL)
    timed = {OURS: ours.attention(work, inputs, empty(work.output_shape, work.activation), device)}
    timed[OURS].run()
    expected = timed[OURS].output().astype(np.float32)
    work.check(expected)
    if hopper_tiles(work.variant, work.rows, device):
        output = empty(work.output_shape, work.activation)
        timed[WITHOUT_HOPPER] = ours.attention(work, inputs, output, replace(device, hopper=False))

    not_timed = {}
    for name, peer in gpu.attention_peers(work).items():
        if reason := why_no_torch():
            not_timed[name] = reason
            continue
        try:
            implementation = gpu.torch_graph(peer, work, copies)
            implementation.run()
            difference = np.abs(implementation.output() - expected).max() / np.abs(expected).max()
        except Exception as error:  # a peer that lacks a shape or a card says so in its own way
            not_timed[name] = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            continue
        # Over an fp8 cache, some peers round the queries and weights to fp8 as well.
        if difference <= (0.1 if work.cache.itemsize == 1 else 0.01):
            timed[name] = implementation
        else:
            not_timed[name] = f"its output differs from kvplug's by {difference:.2g} of the largest value"

    result = _time(timed, rounds, work.moved_bytes, work.flops, not_timed)
    if not np.array_equal(timed[OURS].output(), expected):
        raise KvplugError("kvplug's output changed from one run to another.")
    return result


def _time(
    timed: Mapping[str, Implementation], rounds: int, moved_bytes: int, flops: int, not_timed: dict[str, str]
) -> Result:
    timings = measure(timed, rounds, cuda_clock)
    rate = moved_bytes / timings.median(OURS) / 1e9
    peak = peak_gigabytes_per_second()
    return {
        "microseconds": timings.medians(1e6),
        "not_timed": not_timed,
        **timings.against_fastest(timed.keys() - {OURS, WITHOUT_HOPPER, UNFUSED}),
        "gigabytes_per_second": rate,
        "share_of_peak": rate / peak if peak else None,
        "teraflops": flops / timings.median(OURS) / 1e12,
    }
