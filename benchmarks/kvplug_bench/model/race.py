"""Timing two contestants in turns, and the row of the report that comes of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean, median
from typing import NamedTuple

from kvplug_bench.timing import own_core, settle


class Lap(NamedTuple):
    seconds: float
    answers: list[list[int]]


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    ours: float
    peer: float
    peer_name: str
    ratio: float  # how many times as fast we are: the median of the rounds' ratios
    spread: tuple[float, float]  # the least and the greatest of them
    target: float
    rounds: int
    agreement: float  # the share of our answers that equal the peer's, token for token
    note: str


class Race(NamedTuple):
    ours: list[Lap]
    peer: list[Lap]

    def row(self, name: str, peer_name: str, target: float, tokens: int = 0, note: str = "") -> Row:
        """A rate if a lap makes `tokens`, and otherwise a time."""
        rounds = list(zip(*self, strict=True))
        ratios = [peer.seconds / ours.seconds for ours, peer in rounds]
        seconds = [median(lap.seconds for lap in laps) for laps in self]
        our_figure, peer_figure = (tokens / each if tokens else each * 1e3 for each in seconds)
        return Row(
            name,
            unit="tokens/s" if tokens else "ms",
            ours=our_figure,
            peer=peer_figure,
            peer_name=peer_name,
            ratio=median(ratios),
            spread=(min(ratios), max(ratios)),
            target=target,
            rounds=len(rounds),
            agreement=mean(
                float(one == other)
                for ours, peer in rounds
                for one, other in zip(ours.answers, peer.answers, strict=True)
            ),
            note=note,
        )


def timed(answer: Callable[[], list[list[int]]]) -> Lap:
    with own_core():
        start = time.perf_counter()
        answers = answer()
        return Lap(time.perf_counter() - start, answers)


def race(ours: Callable[[], Lap], peer: Callable[[], Lap], rounds: int) -> Race:
    """They take turns to go first. A round before the others is not counted: it brings memory in."""
    laps = Race([], [])
    turns = [(ours, laps.ours), (peer, laps.peer)]
    for _ in range(1 + rounds):
        for run, results in turns:
            settle()
            results.append(run())
        turns.reverse()
    return Race(laps.ours[1:], laps.peer[1:])
