"""One workload's contestants: checked against each other, then timed in turns with the machine's limits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug_bench.cpu.workload import CpuWorkload, LatentWorkload
from kvplug_bench.machine import arithmetic_probe, memory_probe
from kvplug_bench.timing import Contestant

OURS, BASELINE, MEMORY, ARITHMETIC = "kvplug", "baseline", "memory", "arithmetic"
# A peer gets a second trial, and then the rounds, if it is within these factors of the fastest.
HEATS = (2, 1.3)
FEWEST_ROUNDS = 3
BRIEF_SECONDS = 0.05  # a first trial this brief may be mostly loading code and allocating, so it is always repeated
# Of the difference's norm over the output's. Narrow types round their weights or their sums, each in its own way.
TOLERANCE, NARROW_TOLERANCE = 1e-4, 0.05

Entry = Callable[[], Contestant]


@dataclass(frozen=True)
class Effort:
    threads: int
    rounds: int
    seconds: float | None = None  # after which a race ends early, once it has had FEWEST_ROUNDS and a winner


@dataclass(frozen=True)
class Race:
    """A ratio is the median of the rounds' ratios, and its range is their least and greatest."""

    work: CpuWorkload | LatentWorkload
    threads: int
    rounds: int
    milliseconds: dict[str, float]  # each contestant's median; its best trial, for one that fell out in the heats
    fastest_peer: str | None
    speedup: float | None  # over that peer
    speedup_range: list[float] | None
    over_baseline: float | None  # over kvplug's own step in float32 or, for drafts, with one token
    gigaflops: float
    peak_gigaflops: float
    gigabytes_per_second: float | None  # where the cache comes from memory
    memory_gigabytes_per_second: float | None
    left_out: dict[str, str] = field(default_factory=dict)  # peers that cannot take this step, and why

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "Race":
        work: Any = (CpuWorkload if "kind" in row["work"] else LatentWorkload)(**row["work"])
        return cls(**{**row, "work": work})

    @property
    def title(self) -> str:
        return f"{self.work.title}, {self.threads} thread{'s' * (self.threads > 1)}"

    @property
    def far_behind(self) -> set[str]:
        """The peers that fell out in the first heat."""
        times = {name: time for name, time in self.milliseconds.items() if name != OURS}
        return {name for name, time in times.items() if time > HEATS[0] * min(times.values())}

    @property
    def arithmetic_share(self) -> float:
        return self.gigaflops / self.peak_gigaflops

    @property
    def memory_share(self) -> float:
        return (self.gigabytes_per_second or 0) / (self.memory_gigabytes_per_second or 1)

    @property
    def share(self) -> float:
        """Of the limit that binds."""
        return max(self.arithmetic_share, self.memory_share)


def run_race(
    work: CpuWorkload | LatentWorkload,
    ours: Contestant,
    peers: Mapping[str, Entry],
    effort: Effort,
    baseline: Contestant | None = None,
) -> Race:
    ours.run()
    if baseline:
        baseline.run()
        if work.kind == "decode":
            _check(work, ours, "its float32 cache", baseline)
    trials, finalists, left_out = _heats(work, ours, peers)
    runners = {OURS: ours, **finalists, **({BASELINE: baseline} if baseline else {})}
    runners |= {ARITHMETIC: arithmetic_probe(effort.threads), MEMORY: memory_probe(effort.threads)}
    seconds = _rounds(runners, [*finalists], effort)

    median = trials | {name: float(np.median(times)) for name, times in seconds.items()}
    peer = min(finalists, key=median.__getitem__, default=None)
    ratios = None if peer is None else seconds[peer] / seconds[OURS]
    streams = work.kind in ("decode", "drafts", "layer")
    return Race(
        work,
        effort.threads,
        rounds=len(seconds[OURS]),
        milliseconds={name: median[name] * 1e3 for name in (OURS, *trials)},
        fastest_peer=peer,
        speedup=None if ratios is None else float(np.median(ratios)),
        speedup_range=None if ratios is None else [float(ratios.min()), float(ratios.max())],
        over_baseline=float(np.median(seconds[BASELINE] / seconds[OURS])) if baseline else None,
        gigaflops=work.flops / median[OURS] / 1e9,
        peak_gigaflops=1e-9 / median[ARITHMETIC],
        gigabytes_per_second=work.cache_bytes / median[OURS] / 1e9 if streams else None,
        memory_gigabytes_per_second=1e-9 / median[MEMORY] if streams else None,
        left_out=left_out,
    )


def _heats(
    work: CpuWorkload | LatentWorkload, ours: Contestant, peers: Mapping[str, Entry]
) -> tuple[dict[str, float], dict[str, Contestant], dict[str, str]]:
    """The best trials, the peers that may be the fastest, and those left out. The slow would take most of the time."""
    trials, running, left_out = {}, {}, {}
    for name, entry in peers.items():
        try:
            running[name] = entry()
        except KvplugError as error:
            left_out[name] = str(error)
            continue
        trials[name] = running[name].turn()
        _check(work, ours, name, running[name])

    def within(factor: float) -> dict[str, Contestant]:
        return {name: peer for name, peer in running.items() if trials[name] <= factor * min(trials.values())}

    brief = {name: peer for name, peer in running.items() if trials[name] * peer.steps < BRIEF_SECONDS}
    if len(again := within(HEATS[0]) | brief) > 1:
        trials |= {name: min(trials[name], peer.turn()) for name, peer in again.items()}
    return trials, within(HEATS[1]), left_out


def _check(work: CpuWorkload | LatentWorkload, ours: Contestant, name: str, other: Contestant) -> None:
    expected, found = (each.output().astype(np.float32, copy=False) for each in (ours, other))
    error, norm = (np.sqrt(np.square(values).sum()) for values in (found - expected, expected))
    if not error <= norm * (TOLERANCE if work.cache == "float32" else NARROW_TOLERANCE):
        raise KvplugError(
            f"kvplug and {name} give different outputs for {work.title} (by {error / norm:.2g} of their norm), "
            "so their times cannot be compared."
        )


def _rounds(runners: Mapping[str, Contestant], peers: Sequence[str], effort: Effort) -> dict[str, Array]:
    runners[MEMORY].run()  # so that the first round starts as cold as the others
    rounds, wins, spent = [], set[bool](), 0.0
    for done in range(effort.rounds):
        if effort.seconds and done >= FEWEST_ROUNDS and spent > effort.seconds and len(wins) == 1:
            break
        rounds.append(seconds := {name: runner.turn() for name, runner in runners.items()})
        wins.add(all(seconds[OURS] <= seconds[peer] for peer in peers))
        spent += sum(seconds[name] * runner.steps for name, runner in runners.items())
    return {name: np.array([seconds[name] for seconds in rounds]) for name in runners}
