"""The manager for window layers, which free the blocks behind their window."""

from kvplug.runtime.cache.paged import PagedManager
from kvplug.runtime.sequence import Sequence

PROMPT_TAIL = 1024  # a later prompt is likely to diverge within this many tokens of a prompt's end


class WindowManager(PagedManager):
    """A sequence holds the blocks of its window and of its step. Those before them are -1 in its table.

    A prefix matches if the window before its end is cached, whatever became of the rest.
    """

    def __init__(self, size: int, block_size: int, window: int, min_blocks: int) -> None:
        """Admit a sequence once there are `min_blocks` for it: its window, and a first chunk."""
        super().__init__(size, block_size)
        self._behind = self.blocks_for(window - 1)  # the blocks that a block's first token sees before its own
        self._min_blocks = min_blocks

    def table(self, sequence: Sequence) -> list[int]:
        return sequence.window_blocks

    def match(self, prefix: list[bytes]) -> int:
        end = len(prefix)
        for index in reversed(range(end)):
            if index < end - self._behind:
                break
            if self.pool.find(prefix[index]) is None:
                end = index
        return end

    def needs(self, sequence: Sequence, prefix: list[bytes]) -> int:
        first = self._first_block(len(prefix))
        blocks = min(self.blocks_for(len(sequence.tokens)) - first, self._min_blocks)
        return blocks - self._in_use(self.pool.match_prefix(prefix[first:]))

    def admit(self, sequence: Sequence, prefix: list[bytes]) -> None:
        first = self._first_block(len(prefix))
        cached = self.pool.match_prefix(prefix[first:])
        self.pool.share(cached)
        sequence.window_blocks = [-1] * first + cached
        self.reserve(sequence, min(len(sequence.tokens), (first + self._min_blocks) * self.block_size))

    def begin_step(self, running: list[Sequence]) -> None:
        for sequence in running:
            table = sequence.window_blocks
            # It keeps the window of its last whole block, from which the next turn of a conversation will go on.
            first = end = self._first_block(sequence.num_cached // self.block_size)
            while first and table[first - 1] >= 0:
                first -= 1
            for index in range(first, end):
                self.pool.release([table[index]], likely=self._is_likely_wanted(sequence, index))
                table[index] = -1

    def _first_block(self, blocks: int) -> int:
        """Return the index of the first block that is seen after this many whole ones."""
        return max(blocks - self._behind, 0)

    def _is_likely_wanted(self, sequence: Sequence, index: int) -> bool:
        """Whether a block is in the window of the prompt's tail, or of the place where it left earlier prompts."""
        tail = (sequence.num_prompt_tokens - PROMPT_TAIL) // self.block_size
        if self._first_block(tail) <= index < sequence.num_prompt_tokens // self.block_size:
            return True
        diverged = sequence.diverges_at // self.block_size
        return self._first_block(diverged) <= index < diverged
