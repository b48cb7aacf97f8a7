"""The source model's logits on a few sequences. An export is checked against them, and keeps a sample of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model import Model
from kvplug_export.replay import CHUNK, replay

TAIL = 24  # logits are compared at each sequence's last positions
KEPT_COLUMNS = 256
UNSTABLE = 5  # times the median row's error


def probe_sequences(vocab_size: int, max_context: int, window: int) -> list[Array]:
    """The first reaches past the window, and past one chunk.

    A model that ignores its window is right until there, and so is one that takes a token's row for its position.
    """
    generator = np.random.default_rng(0)
    return [
        generator.integers(vocab_size, size=min(length, max_context)) for length in (max(window, CHUNK) + 100, 35, 7)
    ]


@dataclass(frozen=True)
class Probe:
    sequences: Sequence[Array]
    columns: Array  # of the vocabulary
    logits: Array  # [the sequences' tails, one after another; columns]
    plain_error: float = 0.0  # of the source model itself, run in the export's 16-bit type or with its ties tipped
    unstable_rows: Sequence[int] = ()  # of `logits`: those that the source itself cannot hold in 16 bits
    may_reroute: bool = False  # rounding can tip a few tokens, as by sending them to other experts

    @property
    def tolerance(self) -> float:
        """Small logits, as in an untrained model, get a tolerance as small."""
        return 1e-3 * min(1.0, float(np.abs(self.logits).max())) + 2 * self.plain_error

    def largest_error(self, model: Model) -> float:
        """Sequences are cut to what the model can hold, and left out if none of their tail is left.

        So is one that the cut would give other rotary factors.
        """
        limits = model.limits
        room = min(limits.max_context, limits.max_blocks * limits.block_size)
        tails = [range(len(sequence))[-TAIL:] for sequence in self.sequences]
        kept = [at for at, tail in enumerate(tails) if tail.start < room and not limits.hides_length(room, tail.stop)]
        if not kept:
            raise KvplugError(f"The model holds {room} tokens of a sequence, too few to check it against its source.")
        found = replay(model, [self.sequences[index][:room] for index in kept], [tails[index].start for index in kept])
        owners = np.repeat(np.arange(len(tails)), [*map(len, tails)])
        rows = np.flatnonzero((np.concatenate(tails) < room) & np.isin(owners, kept))
        errors = np.abs(found[..., self.columns] - self.logits[rows]).max(axis=(0, 2))
        # No rounding excuses a NaN, even in an unstable row.
        errors[np.isin(rows, self.unstable_rows) & np.isfinite(errors)] = 0
        if self.may_reroute:
            errors[rerouted(errors, len(errors))] = 0
        return float(errors.max())

    def write(self, path: Path) -> None:
        kept = slice(None, None, max(1, len(self.columns) // KEPT_COLUMNS))
        np.savez(
            path,
            tokens=np.concatenate(self.sequences),
            lengths=[len(sequence) for sequence in self.sequences],
            columns=self.columns[kept],
            logits=self.logits[:, kept],
            plain_error=self.plain_error,
            unstable_rows=np.array(self.unstable_rows, np.int64),
            may_reroute=self.may_reroute,
        )

    @staticmethod
    def read(path: Path) -> "Probe":
        try:
            with np.load(path) as arrays:
                sequences = np.split(arrays["tokens"], np.cumsum(arrays["lengths"])[:-1])
                plain_error, unstable_rows = float(arrays.get("plain_error", 0)), list(arrays.get("unstable_rows", ()))
                may_reroute = bool(arrays.get("may_reroute", False))
                return Probe(sequences, arrays["columns"], arrays["logits"], plain_error, unstable_rows, may_reroute)
        except (OSError, EOFError, KeyError, ValueError, BadZipFile) as error:
            raise KvplugError(f"{path} cannot be read ({error}). Export the model again.") from error


def unstable_among(errors: Array) -> list[int]:
    """The rows at which rounding tips a model into quite different logits."""
    return [int(row) for row in np.flatnonzero(errors > UNSTABLE * np.median(errors))]


def rerouted(errors: Array, tokens: int) -> Array:
    """The rows that are put down to other experts: the worst that are finite, one for every ten tokens or part of ten.

    Where two experts nearly tie for a token, rounding can choose either, and not at the same tokens in two runs.
    """
    finite = np.flatnonzero(np.isfinite(errors))
    worst: Array = finite[np.argsort(-errors[finite])[: -(-tokens // 10)]]
    return worst
