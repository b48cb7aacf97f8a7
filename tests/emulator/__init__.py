"""A stand-in for the CUDA driver that interprets PTX on the CPU and checks every access. See README.md."""

import ctypes
import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cmake_build import build

CARDS = {90: 0, 80: 1, 86: 2, 89: 3, 100: 4, 120: 5, 75: 6}
"""The device ordinal of each architecture."""

_LIBRARY = "libcuda.so.1"


@dataclass(frozen=True)
class Traffic:
    bytes: int
    """Requested by lanes. Lanes of one instruction that share an address count once."""
    sector_bytes: int
    """32 for each sector that a warp instruction touches."""


@dataclass(frozen=True)
class InstructionCounts:
    opcode: str
    file: str
    line: int
    executed: int
    bank_conflicts: int
    """Shared-memory wavefronts beyond the ideal, over all executions."""


@dataclass(frozen=True)
class LaunchProfile:
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    """Static and dynamic."""
    block_instructions: list[int]
    """Warp instructions of each block, x fastest."""
    loads: dict[int, Traffic]
    """By the allocation's base address."""
    stores: dict[int, Traffic]
    """The same. An atomic counts as a store."""
    instructions: list[InstructionCounts]
    """Every memory and tensor-core instruction, in program order."""

    @property
    def tensor_flops(self) -> int:
        """Two for each product of every `mma` and `wgmma`, whatever its shape. A warp has 16 rows of either."""
        shapes = (
            (re.match(r"(?:wg)?mma.*\.m\d+n(\d+)k(\d+)", item.opcode), item.executed) for item in self.instructions
        )
        return sum(2 * 16 * math.prod(map(int, shape.groups())) * executed for shape, executed in shapes if shape)


@cache
def real_gpu() -> bool:
    """Whether tests should use a real driver. A child process asks, since a process can hold only one driver."""
    if os.environ.get("KVPLUG_TEST_EMULATOR") == "1":
        return False
    # This fails with no driver, with a driver but no device, and with the emulator, which exports no cuInit symbol.
    probe = f"import ctypes, sys; sys.exit(ctypes.CDLL({_LIBRARY!r}).cuInit(0) != 0)"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


@cache
def library_folder() -> Path:
    """Build the library if it is stale, and return the folder to put on a child's LD_LIBRARY_PATH."""
    return build(Path(__file__).resolve().parent, "emulator")


@cache
def load() -> ctypes.CDLL:
    """Make the emulator this process's libcuda.so.1. Call it before the first use of cuda-python's driver API."""
    library = ctypes.CDLL(str(library_folder() / _LIBRARY))
    if not hasattr(ctypes.CDLL(_LIBRARY), "emulator_shuffle"):
        raise RuntimeError("This process has already loaded a real CUDA driver.")
    library.emulator_shuffle.argtypes = [ctypes.c_bool, ctypes.c_uint64]
    library.emulator_open_profile.restype = ctypes.c_size_t
    library.emulator_close_profile.argtypes = [ctypes.c_size_t]
    library.emulator_close_profile.restype = ctypes.c_char_p
    return library


@contextmanager
def block_order(seed: int) -> Iterator[None]:
    """Run blocks, and the warps of each, in an order shuffled by the seed."""
    load().emulator_shuffle(True, seed)
    try:
        yield
    finally:
        load().emulator_shuffle(False, 0)


@contextmanager
def profile() -> Iterator[list[LaunchProfile]]:
    """Yield a list that holds, on exit, a record of each launch that ran to its end."""
    launches: list[LaunchProfile] = []
    first = load().emulator_open_profile()
    try:
        yield launches
    finally:
        launches.extend(_launch_profile(json.loads(line)) for line in load().emulator_close_profile(first).splitlines())


def _launch_profile(record: dict) -> LaunchProfile:
    for name in ("grid", "block"):
        record[name] = tuple(record[name])
    for name in ("loads", "stores"):
        record[name] = {base: Traffic(*counts) for base, *counts in record[name]}
    record["instructions"] = [InstructionCounts(*fields) for fields in record["instructions"]]
    return LaunchProfile(**record)
