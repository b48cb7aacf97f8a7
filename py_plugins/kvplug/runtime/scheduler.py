"""Continuous batching: which sequences run in a step, on how many tokens, and in which blocks."""

from collections import deque
from collections.abc import Iterable, Iterator

from kvplug.backends.base import Limits
from kvplug.model.step import MEMORY_BOUND_TOKENS, Segment
from kvplug.runtime.cache.block_manager import BlockManager
from kvplug.runtime.sequence import Sequence


class Scheduler:
    """Schedules first come, first served, with chunked prefill and pre-emption by recomputation.

    The oldest sequence is never pre-empted for another, and fits the cache alone, so every sequence finishes.
    """

    def __init__(self, limits: Limits, num_blocks: int, waiting: Iterable[Sequence] = ()) -> None:
        self.limits = limits
        self.block_manager = BlockManager(num_blocks)
        self.waiting = deque(waiting)
        self.running: list[Sequence] = []

    def schedule(self) -> dict[Sequence, Segment]:
        """Return each sequence's share of the next step.

        Those tokens count as cached from here on, so the step must run, or the scheduler be dropped. A layer writes all
        its keys before it reads any, so a sequence can share a block that this same step fills.
        """
        self.free_finished()
        self._make_room()
        segments = {}
        budget = self.limits.max_tokens
        # Sequences that decode were admitted first, so a long prompt cannot crowd them out.
        running = iter(list(self.running))
        while budget and (sequence := next(running, None) or self._admit(budget)):
            start = sequence.num_cached
            tokens = sequence.tokens[start : start + budget]
            reaches_end = start + len(tokens) == len(sequence.tokens)
            segments[sequence] = Segment(tokens, start, sequence.blocks, logits=int(reaches_end))
            self.advance(sequence, len(tokens))
            budget -= len(tokens)
        return segments

    def draft_budgets(self, segments: dict[Sequence, Segment], max_drafts: int) -> Iterator[tuple[Sequence, int]]:
        """Reserve spare blocks for drafts, and yield how many each decoding sequence may have. None is pre-empted."""
        limits = self.limits
        decoding = [sequence for sequence, segment in segments.items() if segment.logits == len(segment.tokens)]
        used = sum(len(segment.tokens) for segment in segments.values())
        spare = min(MEMORY_BOUND_TOKENS, limits.max_tokens, limits.max_rows) - used
        for sequence in decoding:
            end = min(sequence.num_cached + min(max_drafts, spare // len(decoding)), sequence.max_cached)
            if limits.long_rope_after and not sequence.uses_long_rope:
                end = min(end, limits.long_rope_after)
            self._reserve(sequence, end)
            if (budget := min(end, len(sequence.blocks) * limits.block_size) - sequence.num_cached) > 0:
                yield sequence, budget

    def advance(self, sequence: Sequence, count: int) -> None:
        """Count more of a sequence's tokens as cached, and free the blocks that only rejected drafts needed."""
        start = sequence.num_cached
        sequence.num_cached += count
        hashes = sequence.block_hashes(start, sequence.num_cached, self.limits.block_size)
        for index, block_hash in enumerate(hashes, start // self.limits.block_size):
            self.block_manager.register(sequence.blocks[index], block_hash)
        kept = self.limits.blocks_for(len(sequence.tokens))
        self.block_manager.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]

    def free_finished(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.finished]:
            self._remove(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Free a sequence's blocks and queue it again. It resumes from whatever the prefix cache has kept of it."""
        self.waiting.appendleft(sequence)
        self._remove(sequence)

    def _make_room(self) -> None:
        """Give each running sequence blocks for its next token, pre-empting the youngest if there are none."""
        for sequence in self.running[::-1]:
            # Past LongRoPE's threshold all its keys must be computed again, with the long factors.
            if sequence.uses_long_rope != self._needs_long_rope(sequence):
                self.preempt(sequence)
        for sequence in list(self.running):
            while sequence.blocks and not self._reserve(sequence, len(sequence.tokens)):
                self.preempt(self.running[-1])

    def _admit(self, budget: int) -> Sequence | None:
        """Start the first waiting sequence if it fits, and return it."""
        limits = self.limits
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == limits.max_batch:
            return None
        sequence = self.waiting[0]
        sequence.uses_long_rope = self._needs_long_rope(sequence)
        length = len(sequence.tokens)
        # The last token always runs, for its logits.
        prefix = self.block_manager.match_prefix(sequence.block_hashes(0, length - 1, limits.block_size))
        hits = len(prefix) * limits.block_size
        needed = limits.blocks_for(length) - sum(self.block_manager.ref_counts[block] > 0 for block in prefix)
        # With a block to spare for each running sequence, it is not pre-empted right away.
        if needed + len(self.running) > self.block_manager.available or limits.hides_length(hits + budget, length):
            return None
        self.block_manager.share(prefix)
        sequence.blocks = prefix
        sequence.num_cached = hits
        self._reserve(sequence, length)
        if sequence.prefix_hits is None:
            sequence.prefix_hits = hits
        self.running.append(sequence)
        return self.waiting.popleft()

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Give a sequence blocks for that many tokens, or as many as there are. Return whether they were enough."""
        missing = self.limits.blocks_for(tokens) - len(sequence.blocks)
        given = min(missing, self.block_manager.available)
        sequence.blocks += [self.block_manager.allocate() for _ in range(given)]
        return given == missing

    def _remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.block_manager.release(sequence.blocks)
        sequence.blocks = []

    def _needs_long_rope(self, sequence: Sequence) -> bool:
        return 0 < self.limits.long_rope_after < len(sequence.tokens)
