"""Timing CUDA graphs with events, so that no time on the host counts."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph
from kvplug.dtypes import Array


class Contestant(NamedTuple):
    replay: Callable[[], object]  # on the default stream
    runs: int  # in one replay
    output: Callable[[], Array]  # of the last run


def captured(runs: Sequence[Callable[..., object]], output: Callable[[], Array]) -> Contestant:
    """Each run takes the keyword `stream`."""
    runs[0](stream=0)  # compiles and loads, which a capture must not
    graph = Graph(lambda stream: [run(stream=stream) for run in runs])
    return Contestant(lambda: graph.launch(0), len(runs), output)


def time_in_turns(contestants: Mapping[str, Contestant], rounds: int) -> dict[str, Array]:
    """The seconds that one run took, for each round."""
    start, end = (driver.call("cuEventCreate", 0) for _ in range(2))
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    try:
        for _ in range(rounds):
            for name, contestant in contestants.items():
                contestant.replay()  # keeps the card busy while the timed replay is being launched
                driver.call("cuEventRecord", start, 0)
                contestant.replay()
                driver.call("cuEventRecord", end, 0)
                driver.call("cuEventSynchronize", end)
                seconds[name].append(driver.call("cuEventElapsedTime", start, end) / 1e3 / contestant.runs)
    finally:
        for event in (start, end):
            driver.call("cuEventDestroy", event)
    return {name: np.array(times) for name, times in seconds.items()}
