"""Continuous batching: which sequences run in a step, and on how many tokens."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvplug.model.spec import CacheSize
from kvplug.model.step import MEMORY_BOUND_TOKENS, Segment
from kvplug.runtime.cache.cache import Cache
from kvplug.runtime.cache.sizing import CachePlan
from kvplug.runtime.request_queue import RequestQueue
from kvplug.runtime.sequence import Request, Sequence

PROMPT_ROWS = 128  # of logits in one step, for prompt logprobs
SHORT_SHARE = 4  # short requests pass the queue while they hold less than one in this many of the batch's places
PATIENCE_STEPS = 256


@dataclass(slots=True)
class _Budget:
    """What is left of a step. Every sequence in it takes at least one of each."""

    tokens: int
    rows: int

    def __bool__(self) -> bool:
        return self.tokens > 0 and self.rows > 0


class Scheduler:
    """Shares the batch and the cache among requests, with chunked prefill and pre-emption by recomputation.

    The request with the fewest running sequences is served next. If there is no room for it, it takes some:
    - from a request that runs at least two more sequences,
    - from any long request, if it is a short one,
    - and from whichever have run longest, once it has waited too long with none running.

    A sequence gives way only if it got further since it last did, and fits the cache alone, so every sequence finishes.
    """

    def __init__(self, plan: CachePlan) -> None:
        self._plan = plan
        self.limits = plan.limits
        self.cache = Cache(plan, plan.first_size)
        self.waiting = RequestQueue()
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.preemptions = 0

    @property
    def running(self) -> list[Sequence]:
        """The oldest first."""
        return self.cache.running

    def reset(self, size: CacheSize) -> None:
        """Start again with an empty cache, from any state that an interrupt may have left."""
        sequences = dict.fromkeys([*self.running, *self.waiting])
        for sequence in sequences:
            sequence.blocks = []
            sequence.window_blocks = []
            sequence.draft_slots = []
        self.waiting = RequestQueue(sequence for sequence in sequences if not sequence.finished)
        self.cache = Cache(self._plan, size)

    def schedule(self) -> dict[Sequence, Segment]:
        """Return each sequence's share of the next step. The cache's size may have changed for it.

        Those tokens count as cached from here on, so the step must run, or the scheduler be reset. A layer writes all
        its keys before it reads any, so a sequence can share a block that this same step fills.
        """
        self.free_finished()
        self.cache.begin_step()
        self._make_room()
        if self.waiting:
            self._make_way()

        segments: dict[Sequence, Segment] = {}
        prefilling = []
        # Sequences that decode come first, so a long prompt cannot crowd them out.
        for sequence in self.running:
            if sequence.num_cached + 1 == len(sequence.tokens):
                segments[sequence] = self.cache.next_segment(sequence, sequence.num_cached + 1, 1)
            else:
                prefilling.append(sequence)
        if prefilling or self.waiting:
            self._schedule_prompts(prefilling, segments)
        return segments

    def draft_budgets(self, segments: dict[Sequence, Segment], max_drafts: int) -> Iterator[tuple[Sequence, int]]:
        """Reserve spare room for drafts, and yield how many each decoding sequence may have. None is pre-empted."""
        limits = self.limits
        decoding = [sequence for sequence, segment in segments.items() if segment.start + 1 == len(sequence.tokens)]
        used = sum(len(segment.tokens) for segment in segments.values())
        spare = min(MEMORY_BOUND_TOKENS, limits.max_tokens, limits.max_rows) - used
        for sequence in decoding:
            end = min(sequence.num_cached + min(max_drafts, spare // len(decoding)), sequence.max_cached)
            if limits.long_rope_after and not sequence.uses_long_rope:
                end = min(end, limits.long_rope_after)
            if end > sequence.num_cached and (budget := self.cache.reserve_drafts(sequence, end - sequence.num_cached)):
                yield sequence, budget

    def free_finished(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.finished]:
            self.cache.release(sequence)

    def preempt(self, sequence: Sequence, first: bool = True) -> None:
        """Free a sequence's blocks and queue it again. It resumes from whatever the prefix cache has kept of it."""
        self.preemptions += 1
        sequence.preempted_at = max(sequence.preempted_at, sequence.num_cached)
        self.waiting.put_back(sequence, first)
        self.cache.release(sequence)

    def _make_room(self) -> None:
        """Give each running sequence a block for its next token, by pre-empting others if the cache cannot grow."""
        if self.limits.long_rope_after:
            for sequence in self.running[::-1]:
                # Past LongRoPE's threshold all its keys must be computed again, with the long factors.
                if sequence.uses_long_rope != self._needs_long_rope(sequence):
                    self.preempt(sequence)
        for sequence in [sequence for sequence in self.running if sequence.num_cached >= sequence.room]:
            while sequence in self.running and not self.cache.make_room(sequence):
                self.preempt(self._first_to_give_way(self.running))

    def _make_way(self) -> None:
        """Pre-empt sequences for those that are next in line, as far as these have the right to."""
        counts = self._running_counts()
        first = self.waiting.fairest(counts)
        if first and not counts[first.request] and not self._has_room([first]):
            first.steps_blocked += 1

        line, is_urgent = self._next_in_line()
        while line and (candidates := self._must_give_way(line[0], is_urgent)) and not self._has_room(line):
            if _is_overdue(line[0]):
                self.preempt(candidates[0], first=False)
            else:
                self.preempt(self._first_to_give_way(candidates))

    def _next_in_line(self) -> tuple[list[Sequence], bool]:
        """Return the sequences to admit next, and whether they pass the queue as short ones."""
        counts = self._running_counts()
        first = self.waiting.fairest(counts)
        if first is None:
            return [], False
        running_short = sum(count for request, count in counts.items() if request.is_short)
        places = -(-self.limits.max_batch // SHORT_SHARE) - running_short
        if places > 0 and not _is_overdue(first) and (short := self.waiting.short(places)):
            return short, True
        return [first], False

    def _must_give_way(self, waiting: Sequence, is_urgent: bool) -> list[Sequence]:
        """Return the running sequences whose room a waiting one may take."""
        counts = self._running_counts()
        if _is_overdue(waiting):
            requests = counts.keys() - {waiting.request}
        elif is_urgent:
            requests = {request for request in counts if not request.is_short}
        else:
            requests = {request for request, count in counts.items() if count > counts[waiting.request] + 1}
        return [each for each in self.running if each.request in requests and each.num_cached > each.preempted_at]

    def _first_to_give_way(self, candidates: list[Sequence]) -> Sequence:
        """Return the youngest sequence of the request that runs the most. Short requests come last."""
        counts = self._running_counts()
        return max(reversed(candidates), key=lambda each: (not each.request.is_short, counts[each.request]))

    def _running_counts(self) -> Counter[Request]:
        return Counter([sequence.request for sequence in self.running])

    def _schedule_prompts(self, prefilling: Iterable[Sequence], segments: dict[Sequence, Segment]) -> None:
        """Fill the rest of the step with the prompts that earlier steps began, and with new ones."""
        limits = self.limits
        rows = min(limits.max_rows, limits.max_batch + PROMPT_ROWS)
        budget = _Budget(limits.max_tokens - len(segments), rows - len(segments))
        for sequence in prefilling:
            if not budget:
                return
            if sequence.chunk_end(sequence.num_cached, budget.tokens, budget.rows) < len(sequence.tokens):
                # It has steps to go, so prompts that fit whole in half of this one need not wait for it.
                half = _Budget(budget.tokens // 2, budget.rows // 2)
                budget = _Budget(budget.tokens - half.tokens, budget.rows - half.rows)
                while half and (passing := self._admit(half, whole=True)):
                    segments[passing] = self._next_chunk(passing, half)
                budget = _Budget(budget.tokens + half.tokens, budget.rows + half.rows)
            segments[sequence] = self._next_chunk(sequence, budget)
        while budget and (admitted := self._admit(budget)):
            segments[admitted] = self._next_chunk(admitted, budget)

    def _next_chunk(self, sequence: Sequence, budget: _Budget) -> Segment:
        """Take as much of a sequence's prompt as the budget and the cache allow."""
        start = sequence.num_cached
        end = self.cache.reserve_chunk(sequence, sequence.chunk_end(start, budget.tokens, budget.rows))
        logits = max(end - max(start, sequence.first_logit), 0)
        budget.tokens -= end - start
        budget.rows -= max(logits, 1)
        return self.cache.next_segment(sequence, end, logits)

    def _admit(self, budget: _Budget, whole: bool = False) -> Sequence | None:
        """Start the next waiting sequence if it fits, and return it. With `whole`, all its prompt must fit the step."""
        if len(self.running) == self.limits.max_batch:
            return None
        line, _ = self._next_in_line()
        if not line or not self._has_room(line[:1]):
            return None
        sequence = line[0]
        length = len(sequence.tokens)
        if (hits := self.cache.cached_tokens(sequence)) is None:
            return None
        end = sequence.chunk_end(hits, budget.tokens, budget.rows)
        if (whole and end < length) or self.limits.hides_length(end, length):
            return None
        self.cache.admit(sequence)
        sequence.steps_blocked = 0
        if not sequence.started:
            sequence.prefix_hits = hits
            self.prompt_tokens += length
            self.cached_tokens += hits
        self.waiting.remove(sequence)
        return sequence

    def _has_room(self, sequences: list[Sequence]) -> bool:
        """Tell whether these waiting sequences can all run now. The cache is resized if that helps."""
        if len(self.running) + len(sequences) > self.limits.max_batch:
            return False
        for sequence in sequences:
            sequence.uses_long_rope = self._needs_long_rope(sequence)
        return self.cache.has_room(sequences)

    def _needs_long_rope(self, sequence: Sequence) -> bool:
        return 0 < self.limits.long_rope_after < len(sequence.tokens)


def _is_overdue(sequence: Sequence) -> bool:
    """A long sequence waits longer, since making room for it costs more recomputation."""
    return sequence.steps_blocked > max(PATIENCE_STEPS, len(sequence.tokens))
