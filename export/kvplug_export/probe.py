"""The source model's logits on a few sequences. An export is checked against them, and keeps a sample of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.ort.model import OrtModel, OrtPool
from kvplug.step import Segment, pack_step

BLOCK_SIZE = 16
CHUNK = 512
TAIL = 24  # logits are compared at each sequence's last positions
KEPT_COLUMNS = 256
# How many tokens of each sequence are still to come after each step: prefill, decode, a mixed step, two decodes.
REMAINING = ((12, 4, None), (11, 3, None), (2, 2, 2), (1, 1, 1), (0, 0, 0))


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

    @property
    def tolerance(self) -> float:
        """Small logits, as in an untrained model, get a tolerance as small."""
        return 1e-3 * min(1.0, float(np.abs(self.logits).max()))

    def largest_error(self, model: OrtModel) -> float:
        return float(np.abs(_replay(model, self.sequences)[:, self.columns] - self.logits).max())

    def write(self, path: Path) -> None:
        kept = slice(None, None, max(1, len(self.columns) // KEPT_COLUMNS))
        np.savez(
            path,
            tokens=np.concatenate(self.sequences),
            lengths=[len(sequence) for sequence in self.sequences],
            columns=self.columns[kept],
            logits=self.logits[:, kept],
        )

    @staticmethod
    def read(path: Path) -> "Probe":
        try:
            with np.load(path) as arrays:
                sequences = np.split(arrays["tokens"], np.cumsum(arrays["lengths"])[:-1])
                return Probe(sequences, arrays["columns"], arrays["logits"])
        except (OSError, EOFError, KeyError, ValueError, BadZipFile) as error:
            raise KvplugError(f"{path} cannot be read ({error}). Export the model again.") from error


def _schedule(lengths: Sequence[int]) -> Iterator[list[int]]:
    """How far each sequence has come after each step."""
    for remaining in REMAINING:
        ends = [0 if left is None else max(0, length - left) for length, left in zip(lengths, remaining, strict=True)]
        if remaining is REMAINING[0]:
            yield from ([end, 0, 0] for end in range(CHUNK, ends[0], CHUNK))
        yield ends


def _replay(model: OrtModel, sequences: Sequence[Array]) -> Array:
    lengths = [len(sequence) for sequence in sequences]
    counts = [-(-length // BLOCK_SIZE) for length in lengths]
    tables = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])
    pool = OrtPool(model, sum(counts), BLOCK_SIZE)
    logits: list[list[Array]] = [[] for _ in sequences]
    starts = [0] * len(sequences)
    for ends in _schedule(lengths):
        segments = {
            index: Segment(sequences[index][start:end].tolist(), start, tables[index].tolist(), min(end - start, TAIL))
            for index, (start, end) in enumerate(zip(starts, ends, strict=True))
            if start < end
        }
        if segments:
            rows = iter(pool.run(pack_step(list(segments.values()), BLOCK_SIZE)))
            for index, segment in segments.items():
                logits[index] = [*logits[index], *(next(rows) for _ in range(segment.logits))][-TAIL:]
        starts = ends
    return np.concatenate(logits)
