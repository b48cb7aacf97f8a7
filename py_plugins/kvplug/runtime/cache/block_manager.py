"""Allocating the blocks or slots of one pool, with reference counts and a prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


class BlockManager:
    """Tracks each block as free, used by one or more sequences, or evictable: unused, but kept for its prefix.

    A hash stands for all the tokens up to the end of a block. A block with a hash is full, and is never written again.
    """

    def __init__(self, num_blocks: int) -> None:
        self.ref_counts = [0] * num_blocks
        # A stack, so that a CPU cache touches no more pages than it must.
        self._free = list(reversed(range(num_blocks)))
        # Both are evictable, the least recently used first. Those that are unlikely to be wanted go before the others.
        self._unlikely: OrderedDict[int, None] = OrderedDict()
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._moved_from: dict[int, int] = {}

    @property
    def num_blocks(self) -> int:
        return len(self.ref_counts)

    @property
    def num_cached(self) -> int:
        return len(self._hash_of)

    @property
    def spare(self) -> int:
        """The blocks that can be allocated without evicting one that is likely to be wanted."""
        return len(self._free) + len(self._unlikely)

    @property
    def available(self) -> int:
        return self.spare + len(self._evictable)

    @property
    def used(self) -> int:
        return self.num_blocks - self.available

    @property
    def has_moves(self) -> bool:
        return bool(self._moved_from)

    def grow(self, num_blocks: int) -> None:
        self._free[:0] = reversed(range(self.num_blocks, num_blocks))
        self.ref_counts += [0] * (num_blocks - self.num_blocks)

    def shrink(self, num_blocks: int) -> dict[int, int]:
        """Evict what does not fit, move the blocks past the new end into free ones, and return their new numbers."""
        while self.num_blocks - len(self._free) > num_blocks:
            self.evict()
        staying = sorted(set(range(num_blocks, self.num_blocks)).difference(self._free))
        self._free = [block for block in self._free if block < num_blocks]
        moves = {block: self._free.pop() for block in staying}
        for old, new in moves.items():
            self.ref_counts[new] = self.ref_counts[old]
            self._moved_from[new] = self._moved_from.pop(old, old)
            if block_hash := self._hash_of.pop(old, None):
                self._hash_of[new] = block_hash
                self._block_of[block_hash] = new
        del self.ref_counts[num_blocks:]
        self._unlikely = OrderedDict.fromkeys(moves.get(block, block) for block in self._unlikely)
        self._evictable = OrderedDict.fromkeys(moves.get(block, block) for block in self._evictable)
        return moves

    def take_moves(self, allocated: int) -> list[tuple[int, int]]:
        """Return the (source, target) blocks that have moved since the last call, when memory had `allocated`."""
        moved, self._moved_from = self._moved_from, {}
        return [(old, new) for new, old in moved.items() if old < allocated and new < self.num_blocks]

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def match_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix."""
        cached = takewhile(lambda block_hash: block_hash in self._block_of, hashes)
        return [self._block_of[block_hash] for block_hash in cached]

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._unlikely.pop(block, None)
            self._evictable.pop(block, None)
            self.ref_counts[block] += 1

    def allocate(self) -> int:
        if not self._free:
            self.evict()
        block = self._free.pop()
        self.ref_counts[block] = 1
        return block

    def register(self, block: int, block_hash: bytes) -> None:
        """Enter a full block in the prefix cache, unless another block already holds the same prefix."""
        if self._block_of.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def release(self, blocks: Sequence[int], likely: bool = True) -> None:
        """Drop a reference to each block. `likely` says whether a later request is likely to want them."""
        # Backwards, so that a prefix is evicted from its end: a block is no use without those before it.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if block in self._hash_of:
                (self._evictable if likely else self._unlikely)[block] = None
            else:
                self._free.append(block)

    def evict(self) -> bool:
        """Free the first evictable block, and return whether there was one."""
        block = next(iter(self._unlikely or self._evictable), None)
        return block is not None and self.discard(self._hash_of[block])

    def evict_all(self) -> None:
        while self.evict():
            pass

    def discard(self, block_hash: bytes) -> bool:
        """Free the block of a prefix, unless it is in use. Return whether the prefix is gone."""
        if (block := self._block_of.get(block_hash)) is None:
            return True
        if self.ref_counts[block]:
            return False
        self._unlikely.pop(block, None)
        self._evictable.pop(block, None)
        del self._block_of[self._hash_of.pop(block)]
        self._free.append(block)
        return True
