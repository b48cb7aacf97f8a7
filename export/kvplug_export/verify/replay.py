"""Running known passages through every kind of step, within a model's limits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvplug.backends.base import Limits, Model, ModelRunner
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.spec import Step
from kvplug.model.step import Segment, pack_step
from kvplug_export.verify.sequences import CHUNK, Passage

TREE = 8  # tokens in a tree of drafts
MAX_ROWS = 256  # of logits in one step
MAX_LOGITS = 2**25  # in one step
# How many tokens of each sequence are still to come after each step: prefill, decode, a mixed step, two decodes.
REMAINING = ((12, 4, None), (11, 3, None), (2, 2, 2), (1, 1, 1), (0, 0, 0))
# A lost recurrent state may show only in the first rows of a step, and a model that rounds is allowed a few wrong rows.
# So with pools, each sequence ends with this many more steps.
SHORT_STEPS = 5
SHORT_STEP_TOKENS = 3


class Row(NamedTuple):
    """The logits at one position."""

    passage: int
    position: int
    logits: Array


def rows_per_step(vocab_size: int) -> int:
    """Return how many rows of logits a step may give, so that a large vocabulary takes no more memory."""
    return max(TREE, min(MAX_ROWS, MAX_LOGITS // vocab_size))


def replay(model: Model, passages: Sequence[Passage]) -> Iterator[Row]:
    """Yield the rows of up to three passages. A speculative model gives some of them again, from a tree of drafts.

    A passage is cut to what the model can hold. It is left out if no row is left, or if the cut would give it other
    rotary factors.
    """
    limits = model.limits._replace(max_rows=min(model.limits.max_rows, rows_per_step(model.manifest.vocab_size)))
    room = min(limits.max_context, limits.max_blocks * limits.block_size)
    kept = {
        index: Passage(tokens[:room], first)
        for index, (tokens, first) in enumerate(passages)
        if first < room and not limits.hides_length(room, len(tokens))
    }
    if not kept:
        raise KvplugError(f"The model holds {room} tokens of a sequence, too few to check its logits.")
    blocks = sum(limits.blocks_for(len(passage.tokens)) for passage in kept.values())
    fit_together = blocks <= limits.max_blocks and (len(kept) <= limits.max_slots or not model.manifest.pools)
    for indexes in [list(kept)] if fit_together else [[index] for index in kept]:
        for row in _replay_batch(model, [kept[index] for index in indexes], limits):
            yield row._replace(passage=indexes[row.passage])


def chunked_steps(tokens: list[int], size: int, num_blocks: int, block_size: int, all_logits: bool) -> Iterator[Step]:
    """Yield the steps that run one sequence `size` tokens at a time, alone in its cache and pools."""
    for start in range(0, len(tokens), size):
        chunk = tokens[start : start + size]
        rows = len(chunk) if all_logits else 1
        yield pack_step([Segment(chunk, start, range(num_blocks), rows, slot=0)], block_size)


def _replay_batch(model: Model, passages: Sequence[Passage], limits: Limits) -> Iterator[Row]:
    lengths = [len(passage.tokens) for passage in passages]
    firsts = [passage.first for passage in passages]
    counts = [limits.blocks_for(length) for length in lengths]
    tables = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])
    slots = range(len(passages))[::-1]  # so that a sequence's slot is not its row in the step
    runner = model.runner(sum(counts), len(slots))
    starts = [0] * len(passages)
    for planned in _schedule(lengths, SHORT_STEPS if model.manifest.pools else 0):
        ends = [0 if limits.hides_length(end, length) else end for end, length in zip(planned, lengths, strict=True)]
        while shares := _next_step(starts, ends, firsts, limits):
            segments = []
            for at, (end, rows) in shares.items():
                tokens = passages[at].tokens[starts[at] : end].tolist()
                segments.append(Segment(tokens, starts[at], tables[at].tolist(), rows, slot=slots[at]))
            places = [(at, position) for at, (end, rows) in shares.items() for position in range(end - rows, end)]
            for (at, position), logits in zip(places, runner.run(pack_step(segments, runner.block_size)), strict=True):
                if position >= firsts[at]:
                    yield Row(at, position, logits)
            for at, (end, _) in shares.items():
                starts[at] = end
    if model.manifest.speculative:
        for at, passage in enumerate(passages):
            for position, logits in _as_drafts(model, runner, passage, tables[at]):
                yield Row(at, position, logits)


def _schedule(lengths: Sequence[int], short_steps: int) -> Iterator[list[int]]:
    """Yield how far each sequence has come after each step."""
    goals = [length - short_steps * SHORT_STEP_TOKENS for length in lengths]
    for remaining in REMAINING:
        ends = [0 if left is None else max(0, goal - left) for goal, left in zip(goals, remaining, strict=False)]
        if remaining is REMAINING[0]:
            yield from ([end] + [0] * (len(ends) - 1) for end in range(CHUNK, ends[0], CHUNK))
        yield ends
    for step in range(1, short_steps + 1):
        yield [max(0, goal + step * SHORT_STEP_TOKENS) for goal in goals]


def _as_drafts(model: Model, runner: ModelRunner, passage: Passage, table: Array) -> Iterator[tuple[int, Array]]:
    """Compute late rows again as a branch of a tree, in which each token comes after a wrong sibling."""
    size = min(TREE, passage.rows, model.limits.max_tokens, model.limits.max_rows) // 2 * 2
    if not size:
        return
    start = len(passage.tokens) - size
    tokens = passage.tokens[start : start + size // 2].repeat(2)
    tokens[::2] = (tokens[::2] + 1) % model.manifest.vocab_size
    parents = [index // 2 * 2 - 1 for index in range(size)]
    step = pack_step([Segment(tokens.tolist(), start, table.tolist(), size, parents)], runner.block_size)
    yield from enumerate(runner.run(step)[1::2], start)


def _next_step(
    starts: Sequence[int], ends: Sequence[int], firsts: Sequence[int], limits: Limits
) -> dict[int, tuple[int, int]]:
    """Plan one step towards `ends`. Return, for each sequence in it, its end and its rows of logits."""
    shares: dict[int, tuple[int, int]] = {}
    tokens = limits.max_tokens
    rows = limits.max_rows
    for index, (start, goal, first) in enumerate(zip(starts, ends, firsts, strict=True)):
        first = max(first, start)
        end = min(goal, start + tokens, first + rows)
        if start < end and rows and len(shares) < limits.max_batch and not limits.hides_length(end, goal):
            wanted = max(1, end - first)
            shares[index] = end, wanted
            tokens -= end - start
            rows -= wanted
    return shares
