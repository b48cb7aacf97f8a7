"""The harness that every benchmark uses: implementations are timed in rounds, by a clock of the caller's choice."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvplug.dtypes import Array

OURS = "kvplug"

Result = dict[str, Any]  # one workload's figures, as the JSON report has them


@dataclass(frozen=True)
class Implementation:
    """One way to compute a workload: kvplug's, or a peer's. Only `run` is timed."""

    run: Callable[..., object]
    output: Callable[[], Any] = lambda: np.empty(0)  # fetches what the last run computed
    steps: int = 1  # how many times a run computes the workload
    prepare: Callable[[], object] = lambda: None  # the host's clock calls it before each run


Clock = Callable[[Implementation], float]  # runs it, and returns the seconds that the run took


class Timings(dict[str, list[float]]):
    """Each implementation's seconds for one step, in each round."""

    def median(self, name: str) -> float:
        return float(np.median(self[name]))

    def medians(self, units_per_second: float) -> dict[str, float]:
        return {name: self.median(name) * units_per_second for name in self}

    def speedup(self, name: str, over: str) -> float:
        """Return the median of the rounds' ratios, which a change in the machine's load moves less than the times."""
        return float(np.median(np.divide(self[over], self[name])))

    def against_fastest(self, peers: Iterable[str]) -> Result:
        """Return kvplug's speedup over the peer that has the lowest median."""
        peer = min(peers, key=self.median, default=None)
        if peer is None:
            return {"fastest_peer": None, "speedup": None, "speedup_range": None}
        return {"fastest_peer": peer, **summarise(np.divide(self[peer], self[OURS]))}


def summarise(speedups: Array) -> Result:
    """Return the median of the rounds' speedups, and their range."""
    return {"speedup": float(np.median(speedups)), "speedup_range": [float(speedups.min()), float(speedups.max())]}


def measure(
    implementations: Mapping[str, Implementation],
    rounds: int,
    clock: Clock,
    *,
    alternate: bool = False,
    is_enough: Callable[[Timings], bool] = lambda _: False,
) -> Timings:
    """Run each implementation once a round, so that other load on the machine falls on all of them alike.

    `alternate` reverses the order before each round, and `is_enough` can end the measurement after any round.
    """
    timings = Timings({name: [] for name in implementations})
    order = list(implementations.items())
    for _ in range(rounds):
        if alternate:
            order.reverse()
        for name, implementation in order:
            timings[name].append(clock(implementation) / implementation.steps)
        if is_enough(timings):
            break
    return timings
