"""Timing contestants in turns, so that other load on the machine falls on all of them alike."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvplug.dtypes import Array

SETTLE_SECONDS = 0.1  # at most
WARM_SECONDS = 0.05
THREADS = Path("/proc/self/task")


@dataclass(frozen=True)
class Contestant:
    run: Callable[[], object]
    output: Callable[[], Array] = lambda: np.empty(0)  # of the last run, if it has one. Fetching it is not timed.
    steps: int = 1  # in a run

    def turn(self) -> float:
        """The seconds that a step took."""
        settle()
        with own_core():
            start = time.perf_counter()
            self.run()
            return (time.perf_counter() - start) / self.steps


def settle() -> None:
    """A pool's threads spin for a while after a run, and would take cores from the next contestant."""
    deadline = time.perf_counter() + SETTLE_SECONDS
    while others_running() and time.perf_counter() < deadline:
        time.sleep(2e-4)


def others_running() -> bool:
    """Whether another thread of this process wants a core. Where the system does not say, one may."""
    if not THREADS.exists():
        return True
    for thread in _other_threads():
        with suppress(OSError):  # it has ended
            if (THREADS / f"{thread}/stat").read_text().rpartition(") ")[2][:1] == "R":
                return True
    return False


@contextmanager
def own_core() -> Iterator[None]:
    """Keeps the other threads off this one's core. Linux may wake one there, and take milliseconds to move it."""
    cores = os.sched_getaffinity(0) if THREADS.exists() else set()
    if len(cores) < 2:
        yield
        return
    others = _other_threads()
    _confine(others, cores - {min(cores)})
    os.sched_setaffinity(0, {min(cores)})
    os.sched_setaffinity(0, cores)  # it stays there, and a thread that it starts is free
    try:
        yield
    finally:
        _confine(others, cores)


def _other_threads() -> set[int]:
    return {int(thread.name) for thread in THREADS.iterdir()} - {threading.get_native_id()}


def _confine(threads: set[int], cores: set[int]) -> None:
    for thread in threads:
        with suppress(OSError):  # it has ended
            os.sched_setaffinity(thread, cores)


def time_in_turns(contestants: Mapping[str, Sequence[Callable[[], object]]], rounds: int) -> dict[str, Array]:
    """The seconds that one run took once warm, for each round. A round goes through all of a contestant's runs."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, runs in contestants.items():
            settle()
            warm_until = time.perf_counter() + WARM_SECONDS
            while time.perf_counter() < warm_until:
                runs[-1]()  # the last, so that the timed runs have pushed its data out before they come to it
            start = time.perf_counter()
            for run in runs:
                run()
            seconds[name].append((time.perf_counter() - start) / len(runs))
    return {name: np.array(times) for name, times in seconds.items()}
