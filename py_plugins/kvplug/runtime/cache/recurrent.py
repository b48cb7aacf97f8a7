"""The manager for recurrent layers: a slot for each sequence, and snapshots for the prefix cache."""

from collections import OrderedDict
from dataclasses import dataclass, field

from kvplug.model.step import Segment
from kvplug.runtime.cache.manager import CacheManager
from kvplug.runtime.sequence import Sequence

# A chat template may end a prompt with a few tokens that the next turn's prompt does not have there.
PROMPT_END_MARGIN = 8
MIN_INTERVAL_BLOCKS = 8  # between the periodic snapshots of a prompt
MAX_PERIODIC = 16  # in one prompt


@dataclass(slots=True)
class _Slots:
    """What one running sequence has in the pool."""

    own: int  # which no other sequence sees
    current: int  # has its state after its cached tokens: its own slot, a snapshot, or -1 before its first token
    prompt_blocks: int  # the whole blocks before the last token that it had when it was admitted
    planned: dict[int, bool]  # the snapshots to take in those: by length in blocks, whether it is a periodic one
    held: list[int] = field(default_factory=list)  # the snapshots that its step reads or writes
    latest: bytes | None = None  # the hash of its answer's snapshot


class RecurrentManager(CacheManager):
    """A state cannot be rewound, so a prefix matches only where a snapshot was taken, at the end of a block.

    No state is ever copied. A snapshot is one more write of the step that passes it, and a sequence goes on from one by
    reading it and writing its own slot. Snapshots and drafts take spare slots alone, so a running sequence never waits.
    """

    def __init__(self, size: int, block_size: int, max_slots: int, max_snapshots: int) -> None:
        super().__init__(size, block_size)
        self._max_slots = max_slots
        self._max_snapshots = max_snapshots
        self._slots: dict[Sequence, _Slots] = {}
        self._unwritten: set[int] = set()  # the snapshots that the step being scheduled will write
        self._periodic: OrderedDict[bytes, None] = OrderedDict()  # those that nothing has read yet, the oldest first

    def match(self, prefix: list[bytes]) -> int:
        return next((end for end in range(len(prefix), 0, -1) if self.pool.find(prefix[end - 1]) is not None), 0)

    def is_unwritten(self, prefix: list[bytes]) -> bool:
        """Whether this step writes the prefix's snapshot. Unlike a block, it cannot be read in the same step."""
        return bool(prefix) and self.pool.find(prefix[-1]) in self._unwritten

    def needs(self, sequence: Sequence, prefix: list[bytes]) -> int:
        snapshot = self.pool.find(prefix[-1]) if prefix else None
        return 1 + (snapshot is not None and not self.pool.ref_counts[snapshot])

    def provide(self, count: int) -> bool:
        """Grow the pool until that many slots are free, as far as it may. Return whether they are available."""
        pool = self.pool
        while pool.spare < count and pool.num_blocks < self._max_slots:
            pool.grow(min(2 * pool.num_blocks, self._max_slots))
        return pool.available >= count

    def admit(self, sequence: Sequence, prefix: list[bytes]) -> None:
        held = self.pool.match_prefix(prefix[-1:])
        self.pool.share(held)
        if prefix:
            self._periodic.pop(prefix[-1], None)
        self._slots[sequence] = _Slots(
            own=self.pool.allocate(),
            current=held[0] if held else -1,
            prompt_blocks=(len(sequence.tokens) - 1) // self.block_size,
            planned=self._plan(sequence),
            held=held,
        )

    def with_slots(self, sequence: Sequence, segment: Segment) -> Segment:
        """Return the segment with the slots that it reads and writes, snapshots included."""
        slots = self._slots[sequence]
        size = self.block_size
        end = segment.start + len(segment.tokens)
        snapshots = {}
        for blocks in range(segment.start // size + 1, end // size + 1):
            if (block_hash := self._make_room_for_snapshot(sequence, blocks)) and self.provide(1):
                snapshot = self.pool.allocate()
                self.pool.register(snapshot, block_hash)
                self._unwritten.add(snapshot)
                slots.held.append(snapshot)
                snapshots[blocks * size - 1 - segment.start] = snapshot
        initial = slots.current
        # A token writes one slot, so a snapshot after the last one is also where the next step goes on from.
        slots.current = snapshots.pop(len(segment.tokens) - 1, slots.own)
        return segment._replace(slot=slots.current, initial_slot=initial, snapshots=snapshots)

    def reserve_drafts(self, sequence: Sequence, count: int) -> int:
        """Give a sequence a slot for the state after each of that many drafts, or as many as there are."""
        self.provide(count)
        sequence.draft_slots = [self.pool.allocate() for _ in range(min(count, self.pool.available))]
        return len(sequence.draft_slots)

    def accept_drafts(self, sequence: Sequence, count: int) -> None:
        """Go on from the state after the last accepted draft, which `num_cached` counts already."""
        slots = self._slots[sequence]
        drafts = sequence.draft_slots
        blocks, past_block = divmod(sequence.num_cached, self.block_size)
        if count:
            slots.current = drafts[count - 1]
        if past_block < count and (block_hash := self._make_room_for_snapshot(sequence, blocks)):
            slots.held.append(drafts.pop(count - 1 - past_block))
            self.pool.register(slots.held[-1], block_hash)
        if slots.current in drafts:
            drafts[drafts.index(slots.current)] = slots.own
            slots.own = slots.current
        self.pool.release(drafts)
        sequence.draft_slots = []

    def begin_step(self, running: list[Sequence]) -> None:
        self._unwritten.clear()
        for slots in self._slots.values():
            if slots.held:
                # The pool evicts the last first, and a later snapshot saves more.
                self.pool.release([snapshot for snapshot in reversed(slots.held) if snapshot != slots.current])
                slots.held = [slots.current] if slots.current in slots.held else []

    def release(self, sequence: Sequence) -> None:
        slots = self._slots.pop(sequence)
        self.pool.release([slots.own, *reversed(slots.held)])

    def _plan(self, sequence: Sequence) -> dict[int, bool]:
        """Choose the snapshots of a prompt: at its end, where it leaves earlier prompts, and at intervals.

        The periodic ones serve the first prompt to diverge from this one, wherever it does.
        """
        last = (len(sequence.tokens) - 1 - PROMPT_END_MARGIN) // self.block_size
        interval = MIN_INTERVAL_BLOCKS
        while last // interval > min(MAX_PERIODIC, self._max_snapshots // 2) and interval <= last:
            interval *= 2
        planned = dict.fromkeys(range(interval, last, interval), True)
        return planned | {min(sequence.diverges_at // self.block_size, last): False, last: False}

    def _make_room_for_snapshot(self, sequence: Sequence, blocks: int) -> bytes | None:
        """Return the hash for a snapshot after that many blocks, if one is wanted there and fits the budget."""
        slots = self._slots[sequence]
        in_answer = blocks > slots.prompt_blocks
        if not in_answer and blocks not in slots.planned:
            return None
        size = self.block_size
        (block_hash,) = sequence.block_hashes((blocks - 1) * size, blocks * size, size)
        if self.pool.find(block_hash) is not None:
            return None
        if in_answer:
            # An answer may end at any token, so its one snapshot moves along with it.
            if slots.latest:
                self.pool.discard(slots.latest)
            slots.latest = block_hash
        elif slots.planned[blocks] and not self._add_periodic(block_hash):
            return None
        return block_hash if self.pool.num_cached < self._max_snapshots or self.pool.evict() else None

    def _add_periodic(self, block_hash: bytes) -> bool:
        """Count one more periodic snapshot, if it fits. Most are never read, so they take at most half the budget."""
        if len(self._periodic) >= self._max_snapshots // 2:
            oldest = next(iter(self._periodic), None)
            if oldest is None or not self.pool.discard(oldest):
                return False
            del self._periodic[oldest]
        self._periodic[block_hash] = None
        return True
