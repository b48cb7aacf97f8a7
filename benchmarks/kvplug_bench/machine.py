"""What the machine is, and how fast it reads memory and multiplies."""

import os
import platform
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from kvplug.dtypes import Array
from kvplug.ort.library import multiply_add, read_memory
from kvplug_bench.harness import Implementation

ASSUMED_CACHE_BYTES = 64 * 2**20  # where the system does not say
PROBE_FLOPS = 2_000_000_000  # enough that waking the threads and the vector units hardly counts

_pool = cache(ThreadPoolExecutor)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def resident_bytes() -> int:
    """Return this process's resident memory, or 0 where the system does not say."""
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if status.exists() else 0


@cache
def last_level_cache_bytes() -> int:
    """Return the total size of the last-level caches of the cores that this process may use."""
    caches = {}
    for core in os.sched_getaffinity(0):
        if levels := sorted(Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*/size")):
            caches[levels[-1].with_name("shared_cpu_list").read_text()] = int(levels[-1].read_text().rstrip("K\n"))
    return 1024 * sum(caches.values()) or ASSUMED_CACHE_BYTES


def rotated_bytes() -> int:
    """Return the bytes of KV cache that a run goes through, so that they come from memory as a model's layers do."""
    return 4 * last_level_cache_bytes()


def on_each_thread(function: Callable[[Any], object], parts: Sequence[Any]) -> None:
    others = [_pool(len(parts)).submit(function, part) for part in parts[1:]]
    function(parts[0])
    for other in others:
        other.result()


def memory_probe(threads: int) -> Implementation:
    """Return a loop that only reads, whose steps are bytes. It also pushes other data out of the CPU's caches."""
    words = _words(2 * rotated_bytes() // 8)
    return Implementation(partial(on_each_thread, read_memory, np.array_split(words, threads)), steps=words.nbytes)


def arithmetic_probe(threads: int) -> Implementation:
    """Return a loop of multiply-adds in registers, whose steps are float32 operations."""
    return Implementation(partial(on_each_thread, multiply_add, [PROBE_FLOPS] * threads), steps=PROBE_FLOPS * threads)


@cache
def _words(count: int) -> Array:
    return np.ones(count, np.int64)
