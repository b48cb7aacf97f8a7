"""What the machine is, and how fast it reads memory."""

import os
import platform
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kvplug.ort.library import read_memory

# The caches that a decode contestant rotates through, so that they come from memory as a model's layers do.
ROTATED_BYTES = 400 * 2**20


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def resident_bytes() -> int | None:
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if status.exists() else None


def memory_reader(pool: ThreadPoolExecutor, threads: int) -> Callable[[], object]:
    """A run that reads ROTATED_BYTES once and does next to nothing else."""
    parts = np.array_split(np.ones(ROTATED_BYTES // 8, np.int64), threads)
    return lambda: list(pool.map(read_memory, parts))
