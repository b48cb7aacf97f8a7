"""The blocks of attention layers, and the manager for layers that keep all of a sequence."""

from abc import abstractmethod

from kvplug.runtime.cache.manager import CacheManager
from kvplug.runtime.sequence import Sequence


class PagedManager(CacheManager):
    """A manager whose sequences have a block table, which grows with them."""

    @abstractmethod
    def table(self, sequence: Sequence) -> list[int]:
        """Return the sequence's own list of its blocks."""

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def missing(self, sequence: Sequence, tokens: int) -> int:
        return max(self.blocks_for(tokens) - len(self.table(sequence)), 0)

    def reserve(self, sequence: Sequence, tokens: int) -> int:
        """Give a sequence blocks for that many tokens, or as many as there are. Return the tokens that they hold."""
        table = self.table(sequence)
        table += [self.pool.allocate() for _ in range(min(self.missing(sequence, tokens), self.pool.available))]
        return len(table) * self.block_size

    def register(self, sequence: Sequence, first: int, hashes: list[bytes]) -> None:
        """Enter the blocks from index `first` on in the prefix cache."""
        for block, block_hash in zip(self.table(sequence)[first:], hashes, strict=False):
            self.pool.register(block, block_hash)

    def truncate(self, sequence: Sequence, tokens: int) -> None:
        """Take back the blocks past those that this many tokens need."""
        table = self.table(sequence)
        kept = self.blocks_for(tokens)
        self.pool.release([block for block in table[kept:] if block >= 0])
        del table[kept:]

    def release(self, sequence: Sequence) -> None:
        self.truncate(sequence, 0)

    def resize(self, num_blocks: int, running: list[Sequence]) -> None:
        """Grow the pool, or shrink it to no less than is in use."""
        if num_blocks > self.pool.num_blocks:
            self.pool.grow(num_blocks)
        elif num_blocks < self.pool.num_blocks and (moves := self.pool.shrink(num_blocks)):
            # In place, since the segments of a step that is being scheduled have these lists.
            for table in map(self.table, running):
                table[:] = [moves.get(block, block) for block in table]

    def _in_use(self, blocks: list[int]) -> int:
        return sum(self.pool.ref_counts[block] > 0 for block in blocks)


class FullManager(PagedManager):
    """A sequence holds a block for each of its tokens, from its first step on."""

    def table(self, sequence: Sequence) -> list[int]:
        return sequence.blocks

    def match(self, prefix: list[bytes]) -> int:
        return len(self.pool.match_prefix(prefix))

    def needs(self, sequence: Sequence, prefix: list[bytes]) -> int:
        return self.blocks_for(len(sequence.tokens)) - self._in_use(self.pool.match_prefix(prefix))

    def admit(self, sequence: Sequence, prefix: list[bytes]) -> None:
        sequence.blocks = self.pool.match_prefix(prefix)
        self.pool.share(sequence.blocks)
        self.reserve(sequence, len(sequence.tokens))
