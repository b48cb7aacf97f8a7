"""`Cache`: all the kinds of state that a model has, as the scheduler sees them."""

from collections import OrderedDict
from collections.abc import Collection

from kvplug.backends.states import Moves
from kvplug.model.spec import BLOCKS, SLOTS, WINDOW_BLOCKS, CacheSize
from kvplug.model.step import Segment
from kvplug.runtime.cache.budget import PagedBudget
from kvplug.runtime.cache.manager import CacheManager
from kvplug.runtime.cache.paged import FullManager, PagedManager
from kvplug.runtime.cache.recurrent import RecurrentManager
from kvplug.runtime.cache.sizing import CachePlan
from kvplug.runtime.cache.window import WindowManager
from kvplug.runtime.sequence import Sequence

SEEN_BLOCKS = 1 << 16  # how many hashes are remembered, to tell where a prompt leaves earlier ones


class Cache:
    """Keeps the books of the pools, with a manager for each. The runner has their memory, and follows `size`."""

    def __init__(self, plan: CachePlan, size: CacheSize) -> None:
        self._plan = plan
        self._block_size = block_size = plan.limits.block_size
        self.managers: dict[str, CacheManager] = {}  # by the name of the pool's size
        self._paged: dict[PagedManager, int] = {}  # each with the bytes of its block
        self._recurrent: RecurrentManager | None = None
        if plan.block_bytes:
            self.managers[BLOCKS] = full = FullManager(size.num_blocks, block_size)
            self._paged[full] = plan.block_bytes
        if plan.window_block_bytes:
            window = WindowManager(size.num_window_blocks, block_size, plan.window, plan.min_window_blocks)
            self.managers[WINDOW_BLOCKS] = window
            self._paged[window] = plan.window_block_bytes
        if plan.max_slots:
            self._recurrent = RecurrentManager(size.num_slots, block_size, plan.max_slots, plan.max_snapshots)
            self.managers[SLOTS] = self._recurrent
        self._budget = PagedBudget(plan, self._paged)
        self.running: list[Sequence] = []  # the sequences that it has admitted, the oldest first
        # Full layers keep every block, so only the other kinds care where prompts diverge.
        self._seen: OrderedDict[bytes, None] | None = OrderedDict() if self.managers.keys() - {BLOCKS} else None
        self._sizes = [self.managers.get(name) for name in CacheSize._fields]

    @property
    def size(self) -> CacheSize:
        return CacheSize(*[manager.pool.num_blocks if manager else 1 for manager in self._sizes])

    @property
    def has_moves(self) -> bool:
        return any(manager.pool.has_moves for manager in self._paged)

    def take_moves(self, allocated: CacheSize) -> Moves:
        """Return the blocks that have moved since the last call, when the runner had this size."""
        return {name: manager.pool.take_moves(getattr(allocated, name)) for name, manager in self.managers.items()}

    def begin_step(self) -> None:
        for manager in self.managers.values():
            manager.begin_step(self.running)

    def cached_tokens(self, sequence: Sequence) -> int | None:
        """Return how many tokens a waiting sequence can skip, or None if it should wait a step to skip more."""
        prefix = self._cached_prefix(sequence)
        return None if self._recurrent and self._recurrent.is_unwritten(prefix) else len(prefix) * self._block_size

    def has_room(self, sequences: list[Sequence]) -> bool:
        """Tell whether these waiting sequences can all start now. The pools are resized if that helps."""
        # With a block to spare for each of the others, the last is not pre-empted right away.
        spare = len(self.running) + len(sequences) - 1
        while True:
            prefixes = {sequence: self._cached_prefix(sequence) for sequence in sequences}
            if self._recurrent and not self._recurrent.provide(_needs(self._recurrent, prefixes)):
                return False
            needs = {manager: spare + _needs(manager, prefixes) for manager in self._paged}
            if self._budget.grow(needs, sequences[0]):
                return True
            # A pool that shrinks may evict some of the prefixes, so the needs are worked out again.
            if not self._budget.divide_anew(needs, sequences[0], self.running):
                return False

    def admit(self, sequence: Sequence) -> None:
        """Start a sequence after its cached prefix. `has_room` must have said that it can."""
        prefix = self._cached_prefix(sequence)
        sequence.num_cached = len(prefix) * self._block_size
        if self._seen is not None:
            hashes = sequence.block_hashes(0, sequence.first_logit, self._block_size)
            seen = next((end for end in range(len(hashes), 0, -1) if hashes[end - 1] in self._seen), 0)
            sequence.diverges_at = max(seen, len(prefix)) * self._block_size
            self._remember(prefix)
        self.running.append(sequence)
        for manager in self.managers.values():
            manager.admit(sequence, prefix)
        self._reserve(sequence, 0)

    def make_room(self, sequence: Sequence) -> bool:
        """Give a running sequence room for its next token, and return whether there was any."""
        end = sequence.num_cached + 1
        needs = {manager: manager.missing(sequence, end) for manager in self._paged}
        if not self._budget.grow(needs, sequence):
            self._budget.divide_anew(needs, sequence, self.running)
        return self._reserve(sequence, end) == end

    def reserve_chunk(self, sequence: Sequence, end: int) -> int:
        """Give a sequence room for its prompt up to `end`, or as much as there is, and return where that ends."""
        if end <= sequence.room:
            return end
        self._budget.grow({manager: manager.missing(sequence, end) for manager in self._paged}, sequence)
        return self._reserve(sequence, end)

    def reserve_drafts(self, sequence: Sequence, count: int) -> int:
        """Give a sequence room for that many drafts, or as many as there is room for, and return their number."""
        count = self._reserve(sequence, sequence.num_cached + count) - sequence.num_cached
        return self._recurrent.reserve_drafts(sequence, count) if self._recurrent else count

    def next_segment(self, sequence: Sequence, end: int, logits: int) -> Segment:
        """Return a sequence's share of the step, up to `end`. Those tokens count as cached from here on."""
        start = sequence.num_cached
        segment = Segment(
            sequence.tokens[start:end], start, sequence.blocks, logits, window_blocks=sequence.window_blocks
        )
        self._advance(sequence, end)
        return self._recurrent.with_slots(sequence, segment) if self._recurrent else segment

    def accept_drafts(self, sequence: Sequence, count: int) -> None:
        """Count the accepted drafts as cached, and free what only the rejected ones needed."""
        self._advance(sequence, sequence.num_cached + count)
        for manager in self._paged:
            manager.truncate(sequence, len(sequence.tokens))
        self._reserve(sequence, 0)
        if self._recurrent:
            self._recurrent.accept_drafts(sequence, count)

    def release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        for manager in self.managers.values():
            manager.release(sequence)

    def evict_all(self) -> None:
        for manager in self.managers.values():
            manager.pool.evict_all()
        if self._seen:
            self._seen.clear()

    def usage(self, sequences: Collection[Sequence]) -> tuple[int, int]:
        """Return the memory of the paged caches that these sequences hold, and all of it, as tokens in every layer."""
        used = total = 0
        for manager, nbytes in self._paged.items():
            used += nbytes * len(set().union(*map(manager.table, sequences)) - {-1})
            total += nbytes * manager.pool.num_blocks
        block_bytes = self._plan.bytes_of(1) or 1
        return used * self._block_size // block_bytes, total * self._block_size // block_bytes

    def _cached_prefix(self, sequence: Sequence) -> list[bytes]:
        """Return the longest prefix that every kind of state has. The tokens whose logits are needed always run."""
        prefix = sequence.block_hashes(0, sequence.first_logit, self._block_size)
        agreed = 0
        while True:
            for manager in self.managers.values():
                length = manager.match(prefix)
                agreed = agreed + 1 if length == len(prefix) else 1
                del prefix[length:]
                if agreed == len(self.managers):
                    return prefix

    def _reserve(self, sequence: Sequence, end: int) -> int:
        """Give a sequence the blocks that there are, up to `end`. Return how much of that they hold."""
        sequence.room = min((manager.reserve(sequence, end) for manager in self._paged), default=sequence.max_cached)
        return min(sequence.room, end)

    def _advance(self, sequence: Sequence, end: int) -> None:
        """Count a sequence's tokens up to `end` as cached, and enter the blocks that they fill in the prefix cache."""
        start = sequence.num_cached
        sequence.num_cached = end
        first = start // self._block_size
        if end // self._block_size > first:
            hashes = sequence.block_hashes(start, end, self._block_size)
            for manager in self._paged:
                manager.register(sequence, first, hashes)
            self._remember(hashes)

    def _remember(self, hashes: list[bytes]) -> None:
        if (seen := self._seen) is not None:
            for block_hash in hashes:
                seen[block_hash] = None
                seen.move_to_end(block_hash)
            while len(seen) > SEEN_BLOCKS:
                seen.popitem(last=False)


def _needs(manager: CacheManager, prefixes: dict[Sequence, list[bytes]]) -> int:
    return sum(manager.needs(sequence, prefix) for sequence, prefix in prefixes.items())
