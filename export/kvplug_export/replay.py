"""Running known sequences through every kind of step, within a model's limits."""

from collections.abc import Iterator, Sequence

import numpy as np

from kvplug.dtypes import Array
from kvplug.model import Limits, Model, Pool
from kvplug.step import Segment, pack_step

CHUNK = 512
TREE = 8  # tokens in a tree of drafts
# How many tokens of each sequence are still to come after each step: prefill, decode, a mixed step, two decodes.
REMAINING = ((12, 4, None), (11, 3, None), (2, 2, 2), (1, 1, 1), (0, 0, 0))


def replay(model: Model, sequences: Sequence[Array], firsts: Sequence[int]) -> Array:
    """`[ways, rows, vocabulary]`: each sequence's logits from its position in `firsts` on, one after another.

    A speculative model has a second way, in which some of the rows come from a tree.
    """
    limits, lengths = model.limits, [len(sequence) for sequence in sequences]
    counts = [limits.blocks_for(length) for length in lengths]
    if sum(counts) > limits.max_blocks:
        alone = [replay(model, [one], [first]) for one, first in zip(sequences, firsts, strict=True)]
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


def _schedule(lengths: Sequence[int]) -> Iterator[list[int]]:
    """How far each sequence has come after each step."""
    for remaining in REMAINING:
        ends = [0 if left is None else max(0, length - left) for length, left in zip(lengths, remaining, strict=False)]
        if remaining is REMAINING[0]:
            yield from ([end] + [0] * (len(ends) - 1) for end in range(CHUNK, ends[0], CHUNK))
        yield ends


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
