"""`CacheManager`: what `Cache` needs of each kind of state."""

from abc import ABC, abstractmethod

from kvplug.runtime.cache.block_manager import BlockManager
from kvplug.runtime.sequence import Sequence


class CacheManager(ABC):
    """Gives sequences their room in one pool, and keeps their prefixes there for later ones.

    A prefix is a list of block hashes, and is as long as those blocks.
    """

    def __init__(self, size: int, block_size: int) -> None:
        self.pool = BlockManager(size)
        self.block_size = block_size

    @abstractmethod
    def match(self, prefix: list[bytes]) -> int:
        """Return the length in blocks of the longest start of a prefix from which a sequence could go on."""

    @abstractmethod
    def needs(self, sequence: Sequence, prefix: list[bytes]) -> int:
        """Return how many of the pool's available blocks or slots `admit` would take."""

    @abstractmethod
    def admit(self, sequence: Sequence, prefix: list[bytes]) -> None:
        """Start a sequence after a prefix that matches, with room for its first step."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """Take back all that a sequence holds."""

    def begin_step(self, running: list[Sequence]) -> None:  # noqa: B027
        """Take back what the sequences held only for the step before."""
