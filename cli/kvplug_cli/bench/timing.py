"""Timing contestants in turns, so that other load on the machine falls on all of them alike."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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
    for thread in THREADS.iterdir():
        with suppress(OSError):  # it has ended
            state = (thread / "stat").read_text().rpartition(") ")[2][:1]
            if state == "R" and int(thread.name) != threading.get_native_id():
                return True
    return False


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
