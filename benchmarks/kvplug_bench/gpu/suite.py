"""The GPU benchmark's measurements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvplug.cuda import driver
from kvplug.cuda.plans.hopper import hopper_tiles
from kvplug.errors import KvplugError
from kvplug.testing.gpu_suite import why_no_torch
from kvplug.testing.hopper_cases import hopper_switched
from kvplug_bench.gpu import ours
from kvplug_bench.gpu.timing import Contestant, time_in_turns
from kvplug_bench.gpu.workload import BatchWorkload
from kvplug_bench.peers import gpu

OURS, WITHOUT_HOPPER, COPY = "kvplug", "kvplug, Hopper off", "device copy"
FEWEST_RUNS, MOST_COPIES = 4, 512


@dataclass(frozen=True)
class Race:
    title: str
    microseconds: dict[str, float]  # each contestant's median
    not_timed: dict[str, str]  # peers, with the reason
    fastest_peer: str | None
    speedup: float | None  # the median of the rounds' ratios to that peer
    speedup_range: list[float] | None
    gigabytes_per_second: float
    share_of_peak: float | None
    teraflops: float


def peak_gigabytes_per_second(ordinal: int) -> float:
    """From the memory's clock and width, at two transfers a cycle."""
    kilohertz, bits = (
        driver.device_attribute(ordinal, name) for name in ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
    )
    return 2 * kilohertz * bits / 8e6


def races(works: Sequence[BatchWorkload], ordinal: int, rounds: int) -> dict[str, Callable[[], Race]]:
    chosen = {work.title: partial(_attention_race, work, ordinal, rounds) for work in works}
    work = [work for work in works if type(work) is BatchWorkload][-1]
    for op, make, moved in (
        ("ReshapeAndCache", ours.cache_write, 2 * work.cache_bytes),
        ("MergeAttention", ours.merge, 3 * work.batch_query.nbytes),
    ):
        title = f"{op} for {work.title}"
        chosen[title] = partial(_copying_race, title, partial(make, work), moved, ordinal, rounds)
    return dict(chosen)


def _copying_race(title: str, make: Callable[[list[int]], Contestant], moved: int, ordinal: int, rounds: int) -> Race:
    copies = rotation(moved, ordinal)
    return _race(title, {OURS: make(copies), COPY: ours.device_copy(moved, copies)}, {}, moved, 0, ordinal, rounds)


def rotation(nbytes: int, ordinal: int) -> list[int]:
    """The copy that each run of a graph takes. By the time that one comes round again, it has left L2."""
    copies = min(-(-4 * driver.device_attribute(ordinal, "L2_CACHE_SIZE") // nbytes), MOST_COPIES)
    return list(range(copies)) * -(-FEWEST_RUNS // copies)


def _attention_race(work: BatchWorkload, ordinal: int, rounds: int) -> Race:
    copies = rotation(work.cache_bytes, ordinal)
    field, not_timed = {OURS: ours.attention(work, copies)}, {}
    field[OURS].replay()
    expected = field[OURS].output().astype(np.float32)
    work.check(expected)
    if hopper_tiles(work.variant, work.queries * work.heads // work.kv_heads, driver.device_facts(ordinal)):
        with hopper_switched(False):
            field[WITHOUT_HOPPER] = ours.attention(work, copies)
    for name, peer in gpu.peers(work).items():
        if reason := why_no_torch():
            not_timed[name] = reason
            continue
        try:
            contestant = gpu.contestant(peer, work, copies)
            contestant.replay()
            difference = np.abs(contestant.output() - expected).max() / np.abs(expected).max()
        except Exception as error:  # a peer that lacks a shape or a card says so in its own way
            not_timed[name] = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            continue
        # Over an fp8 cache, some peers round the queries and weights to fp8 as well.
        if difference <= (0.1 if work.cache.itemsize == 1 else 0.01):
            field[name] = contestant
        else:
            not_timed[name] = f"its output differs from kvplug's by {difference:.2g} of the largest value"
    race = _race(work.title, field, not_timed, work.moved_bytes, work.flops, ordinal, rounds)
    if not np.array_equal(field[OURS].output(), expected):
        raise KvplugError("kvplug's output changed from one run to another.")
    return race


def _race(
    title: str,
    field: dict[str, Contestant],
    not_timed: dict[str, str],
    moved: int,
    flops: int,
    ordinal: int,
    rounds: int,
) -> Race:
    seconds = time_in_turns(field, rounds)
    median = {name: float(np.median(times)) for name, times in seconds.items()}
    peer = min(field.keys() - {OURS, WITHOUT_HOPPER}, key=median.__getitem__, default=None)
    ratios = seconds[peer] / seconds[OURS] if peer else None
    rate, peak = moved / median[OURS] / 1e9, peak_gigabytes_per_second(ordinal)
    return Race(
        title,
        microseconds={name: time * 1e6 for name, time in median.items()},
        not_timed=not_timed,
        fastest_peer=peer,
        speedup=None if ratios is None else float(np.median(ratios)),
        speedup_range=None if ratios is None else [float(ratios.min()), float(ratios.max())],
        gigabytes_per_second=rate,
        share_of_peak=rate / peak if peak else None,
        teraflops=flops / median[OURS] / 1e12,
    )
