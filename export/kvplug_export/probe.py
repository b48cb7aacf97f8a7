"""The source model's logits on a few sequences. An export is checked against them, and keeps a sample of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model import Limits, Model, Pool
from kvplug.step import Segment, pack_step

CHUNK = 512
TAIL = 24  # logits are compared at each sequence's last positions
KEPT_COLUMNS = 256
UNSTABLE = 5  # times the median row's error
TREE = 8  # tokens in a tree of drafts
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
        found = _replay(model, [self.sequences[index][:room] for index in kept], [tails[index].start for index in kept])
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


def _schedule(lengths: Sequence[int]) -> Iterator[list[int]]:
    """How far each sequence has come after each step."""
    for remaining in REMAINING:
        ends = [0 if left is None else max(0, length - left) for length, left in zip(lengths, remaining, strict=False)]
        if remaining is REMAINING[0]:
            yield from ([end] + [0] * (len(ends) - 1) for end in range(CHUNK, ends[0], CHUNK))
        yield ends


def _replay(model: Model, sequences: Sequence[Array], firsts: Sequence[int]) -> Array:
    """`[ways, rows, vocabulary]`: each sequence's logits from its position in `firsts` on, one after another.

    A speculative model has a second way, in which some of the rows come from a tree.
    """
    limits, lengths = model.limits, [len(sequence) for sequence in sequences]
    counts = [limits.blocks_for(length) for length in lengths]
    if sum(counts) > limits.max_blocks:
        alone = [_replay(model, [one], [first]) for one, first in zip(sequences, firsts, strict=True)]
        return np.concatenate(alone, axis=1)
    tables = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])
    pool, starts = model.pool(sum(counts)), [0] * len(sequences)
    logits: list[list[Array]] = [[] for _ in sequences]
    for planned in _schedule(lengths):
        ends = [0 if limits.hides_length(end, length) else end for end, length in zip(planned, lengths, strict=True)]
        while shares := _next_step(starts, ends, firsts, limits):
            segments = [
                Segment(sequences[index][starts[index] : end].tolist(), starts[index], tables[index].tolist(), rows)
                for index, (end, rows) in shares.items()
            ]
            found = iter(pool.run(pack_step(segments, pool.block_size)))
            for index, (end, rows) in shares.items():
                logits[index] += [next(found).copy() for _ in range(rows)]
                starts[index] = end
    tails = [np.array(rows[first - length :]) for rows, first, length in zip(logits, firsts, lengths, strict=True)]
    ways = [tails]
    if model.manifest.speculative:
        ways.append([_as_drafts(model, pool, *each) for each in zip(sequences, tables, tails, strict=True)])
    return np.stack([np.concatenate(way) for way in ways])


def _as_drafts(model: Model, pool: Pool, sequence: Array, table: Array, tail: Array) -> Array:
    """`tail`, with rows computed again as a branch of a tree, in which each token comes after a wrong sibling."""
    size = min(TREE, len(tail), model.limits.max_tokens, model.limits.max_rows) // 2 * 2
    if not size:
        return tail
    start, rows = len(sequence) - size, tail.copy()
    tokens = sequence[start : start + size // 2].repeat(2)
    tokens[::2] = (tokens[::2] + 1) % model.manifest.vocab_size
    parents = [index // 2 * 2 - 1 for index in range(size)]
    step = pack_step([Segment(tokens.tolist(), start, table.tolist(), size, parents)], pool.block_size)
    rows[-size : -size // 2] = pool.run(step)[1::2]
    return rows


def _next_step(
    starts: Sequence[int], ends: Sequence[int], firsts: Sequence[int], limits: Limits
) -> dict[int, tuple[int, int]]:
    """As much of the way to `ends` as one step can take: for each sequence in it, its end and its rows of logits."""
    shares: dict[int, tuple[int, int]] = {}
    tokens, rows = limits.max_tokens, limits.max_rows
    for index, (start, end, first) in enumerate(zip(starts, ends, firsts, strict=True)):
        first = max(first, start)
        end, goal = min(end, start + tokens, first + rows), end
        if start < end and rows and len(shares) < limits.max_batch and not limits.hides_length(end, goal):
            wanted = max(1, end - first)
            shares[index] = end, wanted
            tokens, rows = tokens - (end - start), rows - wanted
    return shares
