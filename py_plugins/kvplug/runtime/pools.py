"""Lending pools to calls."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kvplug.model import Model, Pool


class Pools:
    """With `keep`, the last pool serves the next call: on a GPU its contexts and graphs are slow to make."""

    def __init__(self, model: Model, keep: bool = False) -> None:
        # Read once, for the memory that is free later is less by the kept pool.
        self.model, self.limits = model, model.limits
        self._idle: deque[Pool] = deque(maxlen=int(keep))

    @contextmanager
    def borrowed(self, num_blocks: int) -> Iterator[Pool]:
        """It may have more blocks. One that a call failed in is not lent again."""
        pool = self._idle_pool(num_blocks) or self.model.pool(self._roomy(num_blocks))
        yield pool
        self._idle.append(pool)

    def _idle_pool(self, num_blocks: int) -> Pool | None:
        with suppress(IndexError):
            if (pool := self._idle.pop()).num_blocks >= num_blocks:
                return pool
        return None

    def _roomy(self, num_blocks: int) -> int:
        """A kept pool doubles, so that slowly growing calls seldom need a new one."""
        if not self._idle.maxlen:
            return num_blocks
        return max(num_blocks, min(1 << (num_blocks - 1).bit_length(), self.limits.usual_blocks))
