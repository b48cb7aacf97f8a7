"""Who holds each block of a cache, and which blocks hold a prefix that may come again."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is free, or held by one or more sequences, or idle: held by none, but kept for its prefix.

    A key stands for all the tokens up to the end of a block. A block with a key is full, and is never written again.
    """

    def __init__(self, num_blocks: int) -> None:
        self.holders = [0] * num_blocks
        # A stack, so that a host touches no more of its memory than it must.
        self._free = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is here."""
        found = []
        for key in keys:
            if key not in self._block_of:
                break
            found.append(self._block_of[key])
        return found

    def share(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self.holders[block] += 1

    def allocate(self) -> int:
        if not self._free:
            self._evict()
        block = self._free.pop()
        self.holders[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """If two sequences computed the same prefix, the first one's block stays the one that is found."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a prefix is evicted from its end: a block is no use without those before it.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if self.holders[block]:
                continue
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._free.append(block)

    def evict_all(self) -> None:
        while self._idle:
            self._evict()

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        self._free.append(block)
