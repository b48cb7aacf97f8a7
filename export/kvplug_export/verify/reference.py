"""The logits that a model should give, and how far other logits are from them."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug_export.verify.replay import Row
from kvplug_export.verify.sequences import Passage

LIKELIEST = 256  # tokens whose logits each row keeps, beside its share of the vocabulary
# A shift of a whole row changes no probability, and is not counted up to this share of the largest logit.
# GPT-2's logits are near -100, and in float32 they shift by 0.01 with the order of a sum.
COMMON_SHIFT = 1e-4
MASKED = 1e4  # a logit this large stands for a token that the model never gives
NOISE_PREFIX = "noise."


class Distances(NamedTuple):
    """How far a run is from a reference, with one value for each row."""

    error: Array  # the largest difference of a logit
    kl: Array  # the KL divergence from the reference's distribution, in nats
    shortfall: Array  # how far the logit of the reference's likeliest token is below the run's highest


def joined(runs: Iterable[Distances]) -> Distances:
    return Distances(*np.concatenate([np.empty((3, 0)), *runs], axis=1))


@dataclass(frozen=True)
class Reference:
    """A sample of a model's logits: in each row, those of the likeliest tokens and of a share of all others.

    The shares differ from row to row, so that every token of the vocabulary is kept in some row.
    """

    passages: Sequence[Passage]
    columns: Array  # [rows, kept]: token ids
    logits: Array  # [rows, kept]
    others: Array  # [rows]: the log-sum-exp of the logits that are not kept
    # How far correct runs are from it, by the type in which they compute. Without an entry, they are exact.
    noise: Mapping[str, Distances] = field(default_factory=dict)
    # How far it moves when every token loses its last choice of expert. Rounding does that to a few.
    rerouted: Distances = field(default_factory=lambda: joined([]))

    @staticmethod
    def of(passages: Sequence[Passage], rows: Iterable[Row]) -> "Reference":
        """Sample one run, which must give every row of the passages."""
        count = sum(passage.rows for passage in passages)
        kept: dict[int, tuple[Array, Array, float]] = {}
        for index, logits in _indexed(passages, rows):
            if not np.isfinite(logits.max()):
                raise KvplugError(f"The model gives a logit of {logits.max()}.")
            if index not in kept:
                columns = _columns(logits, index, count)
                kept[index] = columns, logits[columns], _others(logits, columns)
        columns, logits, others = map(np.array, zip(*(kept[index] for index in range(count)), strict=True))
        return Reference(passages, columns, logits, others)

    @property
    def vocab_size(self) -> int:
        return int(self.columns.max()) + 1

    @cached_property
    def largest_logit(self) -> float:
        return largest_magnitude(self.logits)

    def distances(self, rows: Iterable[Row]) -> Distances:
        """Compare a run, which may give any of the rows."""
        with np.errstate(all="ignore"):
            found = [self._distance(index, logits) for index, logits in _indexed(self.passages, rows)]
        return Distances(*np.transpose(found))

    def _distance(self, index: int, logits: Array) -> tuple[float, float, float]:
        columns = self.columns[index]
        expected = self.logits[index]
        found = logits[columns]
        # The maximum is NaN if any logit is, even one that is not kept.
        highest = logits.max()
        error = logit_errors(found, expected, self.largest_logit).max() if np.isfinite(highest) else np.nan
        kl = _kl_divergence(np.append(expected, self.others[index]), np.append(found, _others(logits, columns)))
        return error, kl, highest - found[expected.argmax()]

    def write(self, path: Path) -> None:
        arrays: dict[str, Any] = {
            "tokens": np.concatenate([passage.tokens for passage in self.passages]),
            "lengths": [len(passage.tokens) for passage in self.passages],
            "firsts": [passage.first for passage in self.passages],
            "columns": self.columns,
            "logits": self.logits,
            "others": self.others,
            "rerouted": self.rerouted,
        }
        arrays |= {NOISE_PREFIX + dtype: noise for dtype, noise in self.noise.items()}
        np.savez_compressed(path, **arrays)

    @staticmethod
    def read(path: Path) -> "Reference":
        with stored_arrays(path) as arrays:
            passages = [*map(Passage, stored_sequences(arrays), arrays["firsts"].tolist())]
            noise = {
                name.removeprefix(NOISE_PREFIX): Distances(*arrays[name])
                for name in arrays
                if name.startswith(NOISE_PREFIX)
            }
            rerouted = Distances(*arrays["rerouted"])
            return Reference(passages, arrays["columns"], arrays["logits"], arrays["others"], noise, rerouted)


def largest_magnitude(logits: Array) -> float:
    """Return the largest magnitude of any logit, leaving out the tokens that the model masks."""
    return float(np.abs(logits).max(where=np.abs(logits) < MASKED, initial=0))


def logit_errors(found: Array, expected: Array, largest_logit: float) -> Array:
    """Return the size of each difference, less a small shift that its whole row shares."""
    difference = np.where(found == expected, 0, found - expected)
    middle = (difference.max(axis=-1, keepdims=True) + difference.min(axis=-1, keepdims=True)) / 2
    most = COMMON_SHIFT * largest_logit
    return np.asarray(np.abs(difference - np.clip(middle, -most, most)))


@contextmanager
def stored_arrays(path: Path) -> Iterator[Mapping[str, Array]]:
    try:
        with np.load(path) as arrays:
            yield arrays
    except (OSError, EOFError, KeyError, ValueError, BadZipFile, zlib.error) as error:
        raise KvplugError(f"{path} cannot be read ({error}). Export the model again.") from error


def stored_sequences(arrays: Mapping[str, Array]) -> list[Array]:
    return np.split(arrays["tokens"], np.cumsum(arrays["lengths"])[:-1])


def _indexed(passages: Sequence[Passage], rows: Iterable[Row]) -> Iterator[tuple[int, Array]]:
    offsets = np.cumsum([0, *(passage.rows for passage in passages)]).tolist()
    for passage, position, logits in rows:
        yield offsets[passage] + position - passages[passage].first, logits


def _columns(logits: Array, index: int, rows: int) -> Array:
    kept = min(len(logits), LIKELIEST + -(-len(logits) // rows))
    priority = logits.copy()
    priority[index::rows] = np.inf
    return np.sort(np.argpartition(priority, -kept)[-kept:]).astype(np.int32)


def _others(logits: Array, columns: Array) -> float:
    return log_sum_exp(np.delete(logits, columns))


def log_sum_exp(logits: Array) -> float:
    highest = logits.max(initial=-np.inf)
    if not np.isfinite(highest):
        return float(highest)
    return float(highest + np.log(np.exp(logits.astype(np.float64) - highest).sum()))


def _kl_divergence(expected: Array, found: Array) -> float:
    log_p = expected - log_sum_exp(expected)
    log_q = found - log_sum_exp(found)
    return float(np.sum(np.exp(log_p) * (log_p - log_q), where=log_p > -np.inf))
