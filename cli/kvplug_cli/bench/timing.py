"""Timing contestants in turns, so that other load on the machine falls on all of them alike."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kvplug.dtypes import Array

# A pool's threads spin for a while after a run, and would take cores from the next contestant.
SETTLE_SECONDS = 0.1
WARM_SECONDS = 0.05


def time_in_turns(contestants: Mapping[str, Sequence[Callable[[], object]]], rounds: int) -> dict[str, Array]:
    """The seconds that one run took, for each round. A round goes through all of a contestant's runs."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, runs in contestants.items():
            time.sleep(SETTLE_SECONDS)
            warm_until = time.perf_counter() + WARM_SECONDS
            while time.perf_counter() < warm_until:
                runs[-1]()  # the last, so that the timed runs have pushed its data out before they come to it
            start = time.perf_counter()
            for run in runs:
                run()
            seconds[name].append((time.perf_counter() - start) / len(runs))
    return {name: np.array(times) for name, times in seconds.items()}
