"""What the machine is, and how fast it reads memory and multiplies."""

import os
import platform
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from kvplug.dtypes import Array
from kvplug.ort.library import multiply_add, read_memory
from kvplug_bench.timing import Contestant

ASSUMED_CACHE_BYTES = 64 * 2**20  # where the system does not say
PROBE_FLOPS = 2_000_000_000  # enough that waking the threads and the vector units hardly counts

Part = TypeVar("Part")


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def resident_bytes() -> int | None:
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if status.exists() else None


@cache
def last_level_cache_bytes() -> int:
    """Of all the cores that this process may use."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    caches = {}
    for core in cores:
        if levels := sorted(Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*/size")):
            caches[levels[-1].with_name("shared_cpu_list").read_text()] = int(levels[-1].read_text().rstrip("K\n"))
    return 1024 * sum(caches.values()) or ASSUMED_CACHE_BYTES


def rotated_bytes() -> int:
    """The caches that a contestant goes through in a turn, so that they come from memory as a model's layers do."""
    return 4 * last_level_cache_bytes()


def on_each_thread(function: Callable[[Part], object], parts: Sequence[Part]) -> None:
    others = [_pool(len(parts)).submit(function, part) for part in parts[1:]]
    function(parts[0])
    for other in others:
        other.result()


def memory_probe(threads: int) -> Contestant:
    """Its steps are bytes. It also pushes the others' data out of the CPU's caches."""
    words = _words(2 * rotated_bytes() // 8)
    return Contestant(partial(on_each_thread, read_memory, np.array_split(words, threads)), steps=words.nbytes)


def arithmetic_probe(threads: int) -> Contestant:
    """Its steps are float32 operations."""
    return Contestant(partial(on_each_thread, multiply_add, [PROBE_FLOPS] * threads), steps=PROBE_FLOPS * threads)


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


@cache
def _words(count: int) -> Array:
    return np.ones(count, np.int64)
