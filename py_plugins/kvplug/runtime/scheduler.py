"""Continuous batching: which sequences run in a step, on how many tokens, and in which blocks."""

from collections import deque
from collections.abc import Iterable, Iterator

from kvplug.backends.base import Limits
from kvplug.model.step import Segment
from kvplug.runtime.cache.blocks import BlockPool
from kvplug.runtime.request import Request

# Up to about this many tokens a step waits for the weights, so drafts cost little. Past it they only add arithmetic.
CHEAP_TOKENS = 64


class Scheduler:
    """First come, first served. The oldest sequence is never pre-empted for another, and fits alone, so all finish."""

    def __init__(self, limits: Limits, num_blocks: int, waiting: Iterable[Request] = ()) -> None:
        self.limits, self.blocks = limits, BlockPool(num_blocks)
        self.waiting = deque(waiting)
        self.running: list[Request] = []

    def plan(self) -> dict[Request, Segment]:
        """The next step. Its tokens count as cached from here on, so it must run, or the scheduler be dropped.

        A layer writes all its keys before it reads any. So a sequence can share a block that this same step fills.
        """
        self.retire()
        self._make_room()
        segments, room = {}, self.limits.max_tokens
        # Those that decode came first, so a long prompt cannot crowd them out.
        older = iter(list(self.running))
        while room and (request := next(older, None) or self._admit(room)):
            tokens = request.tokens[request.cached : request.cached + room]
            is_whole = request.cached + len(tokens) == len(request.tokens)
            segments[request] = Segment(tokens, request.cached, request.blocks, logits=int(is_whole))
            self.advance(request, len(tokens))
            room -= len(tokens)
        return segments

    def draft_budgets(self, segments: dict[Request, Segment], most: int) -> Iterator[tuple[Request, int]]:
        """Room for drafts after the sequences that decode. It is only what is spare: none is pre-empted for it."""
        limits = self.limits
        decoding = [request for request, segment in segments.items() if segment.logits == len(segment.tokens)]
        used = sum(len(segment.tokens) for segment in segments.values())
        spare = min(CHEAP_TOKENS, limits.max_tokens, limits.max_rows) - used
        for request in decoding:
            end = min(request.cached + min(most, spare // len(decoding)), request.max_cached)
            if not request.is_long and limits.long_rope_after:
                end = min(end, limits.long_rope_after)
            self._reserve(request, end)
            if (budget := min(end, len(request.blocks) * limits.block_size) - request.cached) > 0:
                yield request, budget

    def advance(self, request: Request, count: int) -> None:
        """That many more of its tokens are cached. Whatever lies behind all its tokens is given back."""
        start, request.cached = request.cached, request.cached + count
        keys = request.block_keys(start, request.cached, self.limits)
        for index, key in enumerate(keys, start // self.limits.block_size):
            self.blocks.publish(request.blocks[index], key)
        kept = self.limits.blocks_for(len(request.tokens))
        self.blocks.release(request.blocks[kept:])
        del request.blocks[kept:]

    def retire(self) -> None:
        for request in [request for request in self.running if request.finished]:
            self._remove(request)

    def preempt(self, request: Request) -> None:
        """It starts again later, from whatever the prefix cache has kept of it."""
        self.waiting.appendleft(request)
        self._remove(request)

    def _make_room(self) -> None:
        for request in self.running[::-1]:
            if request.is_long != self._is_long(request):
                self.preempt(request)
        for request in list(self.running):
            while request.blocks and not self._reserve(request, len(request.tokens)):
                self.preempt(self.running[-1])

    def _admit(self, room: int) -> Request | None:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self.limits.max_batch:
            return None
        request, limits = self.waiting[0], self.limits
        length, request.is_long = len(request.tokens), self._is_long(request)
        # The last token always runs, for its logits.
        found = self.blocks.find(request.block_keys(0, length - 1, limits))
        hits = len(found) * limits.block_size
        needed = limits.blocks_for(length) - sum(self.blocks.holders[block] > 0 for block in found)
        # With a block to spare for each that runs, it is not pre-empted right away.
        if needed + len(self.running) > self.blocks.available or limits.hides_length(hits + room, length):
            return None
        self.blocks.share(found)
        request.blocks, request.cached = found, hits
        self._reserve(request, length)
        if request.hits is None:
            request.hits = hits
        self.running.append(request)
        return self.waiting.popleft()

    def _reserve(self, request: Request, tokens: int) -> bool:
        """Give it blocks for that many tokens, or as many as there are."""
        missing = self.limits.blocks_for(tokens) - len(request.blocks)
        given = min(missing, self.blocks.available)
        request.blocks += [self.blocks.allocate() for _ in range(given)]
        return given == missing

    def _remove(self, request: Request) -> None:
        self.running.remove(request)
        self.blocks.release(request.blocks)
        request.blocks, request.cached = [], 0

    def _is_long(self, request: Request) -> bool:
        return 0 < self.limits.long_rope_after < len(request.tokens)
