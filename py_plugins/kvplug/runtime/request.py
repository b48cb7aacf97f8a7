"""One sequence, as the scheduler sees it."""

import hashlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence

from kvplug.backends.base import Limits
from kvplug.dtypes import Array


class Request(ABC):
    def __init__(self, prompt: Sequence[int], max_cached: int) -> None:
        self.tokens = list(prompt)
        self.max_cached = max_cached  # the most tokens that it can come to have in the cache
        self.finished = False  # any thread may set it, to cancel
        self.blocks: list[int] = []
        self.cached = 0
        self.is_long = False  # whether its cached keys were rotated with LongRoPE's long factors
        self.hits: int | None = None  # the tokens that the prefix cache had when it first ran
        self.drafted = self.accepted = 0
        self._keys: dict[bool, list[bytes]] = {}

    @abstractmethod
    def take(self, logits: Array) -> None:
        """Append the next token, and finish if it is the last."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """Finish without an answer."""

    def block_keys(self, start: int, end: int, limits: Limits) -> list[bytes]:
        """The keys of the blocks that fill up between these two positions."""
        size, keys = limits.block_size, self._keys.setdefault(self.is_long, [])
        for first in range(len(keys) * size, end - size + 1, size):
            before = keys[-1] if keys else bytes([self.is_long])
            # A cryptographic hash, for a collision would hand one user's context to another.
            keys.append(hashlib.sha256(before + array("q", self.tokens[first : first + size]).tobytes()).digest())
        return keys[start // size : end // size]
