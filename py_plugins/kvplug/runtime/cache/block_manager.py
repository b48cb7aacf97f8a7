"""Allocating the KV cache's blocks, with reference counts and a prefix cache."""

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
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def num_blocks(self) -> int:
        return len(self.ref_counts)

    def grow(self, num_blocks: int) -> None:
        self._free[:0] = reversed(range(self.num_blocks, num_blocks))
        self.ref_counts += [0] * (num_blocks - self.num_blocks)

    def match_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix."""
        cached = takewhile(lambda block_hash: block_hash in self._block_of, hashes)
        return [self._block_of[block_hash] for block_hash in cached]

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self.ref_counts[block] += 1

    def allocate(self) -> int:
        if not self._free:
            self._evict()
        block = self._free.pop()
        self.ref_counts[block] = 1
        return block

    def register(self, block: int, block_hash: bytes) -> None:
        """Enter a full block in the prefix cache, unless another block already holds the same prefix."""
        if self._block_of.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a prefix is evicted from its end: a block is no use without those before it.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def evict_all(self) -> None:
        while self._evictable:
            self._evict()

    def _evict(self) -> None:
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        self._free.append(block)
