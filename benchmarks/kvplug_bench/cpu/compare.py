"""One workload's implementations: checked against each other, then timed beside the machine's limits."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass

import numpy as np

from kvplug.errors import KvplugError
from kvplug_bench.clocks import host_clock
from kvplug_bench.cpu.workload import AnyWorkload
from kvplug_bench.harness import OURS, Implementation, Result, Timings, measure
from kvplug_bench.machine import arithmetic_probe, memory_probe

# A peer gets a second trial run, and then the rounds, if its time is within these factors of the fastest peer's.
SECOND_TRIAL_FACTOR = 2
ROUNDS_FACTOR = 1.3
BRIEF_SECONDS = 0.05  # a first trial this brief may be mostly loading code and allocating, so it is always repeated
MIN_ROUNDS = 3
# For the difference's norm over the output's. Narrow types round their weights or their sums, each in its own way.
TOLERANCE = 1e-4
NARROW_TOLERANCE = 0.05

Peers = Mapping[str, Callable[[], Implementation]]


@dataclass(frozen=True)
class Settings:
    threads: int
    rounds: int
    seconds: float = math.inf  # after which the rounds end early, if there were MIN_ROUNDS and they agree on the winner


def compare(
    work: AnyWorkload, ours: Implementation, peers: Peers, settings: Settings, baseline: Implementation | None = None
) -> Result:
    """Time kvplug beside its peers. `baseline` is kvplug's own step in float32 or, for drafts, with one token."""
    ours.run()
    running = {}
    left_out = {}
    for name, create in peers.items():
        try:
            running[name] = create()
        except KvplugError as error:
            left_out[name] = str(error)
    trials = _trial_runs(running)
    for name, peer in running.items():
        _check_outputs(work, ours, name, peer)

    # The slow peers would take most of the time, so only those that may be the fastest get the rounds.
    fastest = {name: running[name] for name in within(ROUNDS_FACTOR, trials)}
    timed = {OURS: ours, **fastest}
    if baseline:
        timed["baseline"] = baseline
        baseline.run()
        if work.kind == "decode":
            _check_outputs(work, ours, "its float32 cache", baseline)
    timed |= {"arithmetic": arithmetic_probe(settings.threads), "memory": memory_probe(settings.threads)}
    timings = _timed_rounds(timed, fastest, settings)

    seconds = trials | timings.medians(1)
    reads_memory = work.kind in ("decode", "drafts", "layer")
    return {
        "title": f"{work.title}, {settings.threads} {'thread' if settings.threads == 1 else 'threads'}",
        "work": asdict(work),
        "threads": settings.threads,
        "rounds": len(timings[OURS]),
        "milliseconds": {name: seconds[name] * 1e3 for name in (OURS, *trials)},
        **timings.against_fastest(fastest),
        "over_baseline": timings.speedup(OURS, over="baseline") if baseline else None,
        "gigaflops": work.flops / seconds[OURS] / 1e9,
        "peak_gigaflops": 1e-9 / seconds["arithmetic"],
        "gigabytes_per_second": work.cache_bytes / seconds[OURS] / 1e9 if reads_memory else None,
        "memory_gigabytes_per_second": 1e-9 / seconds["memory"] if reads_memory else None,
        "left_out": left_out,
    }


def within(factor: float, times: Mapping[str, float]) -> list[str]:
    """Return the names whose time is at most `factor` times the lowest."""
    return [name for name, time in times.items() if time <= factor * min(times.values())]


def _trial_runs(peers: Mapping[str, Implementation]) -> dict[str, float]:
    """Return each peer's best time in one or two runs."""
    first = measure(peers, 1, host_clock).medians(1)
    close = within(SECOND_TRIAL_FACTOR, first)
    again = {name: peer for name, peer in peers.items() if name in close or first[name] * peer.steps < BRIEF_SECONDS}
    second = measure(again, 1, host_clock).medians(1) if len(again) > 1 else {}
    return {name: min(time, second.get(name, time)) for name, time in first.items()}


def _check_outputs(work: AnyWorkload, ours: Implementation, name: str, other: Implementation) -> None:
    expected, found = (each.output().astype(np.float32, copy=False).ravel() for each in (ours, other))
    error, norm = (np.sqrt(np.square(values).sum()) for values in (found - expected, expected))
    if not error <= norm * (TOLERANCE if work.cache == "float32" else NARROW_TOLERANCE):
        raise KvplugError(
            f"kvplug and {name} give different outputs for {work.title} (by {error / norm:.2g} of their norm), "
            "so their times cannot be compared."
        )


def _timed_rounds(timed: Mapping[str, Implementation], peers: Collection[str], settings: Settings) -> Timings:
    def is_enough(timings: Timings) -> bool:
        spent = sum(sum(timings[name]) * each.steps for name, each in timed.items())
        wins = [all(time <= timings[peer][index] for peer in peers) for index, time in enumerate(timings[OURS])]
        return len(wins) >= MIN_ROUNDS and spent > settings.seconds and len(set(wins)) == 1

    timed["memory"].run()  # so that the first round starts as cold as the others
    return measure(timed, settings.rounds, host_clock, is_enough=is_enough)
