"""One attention step with its data, in the layouts that the contestants need."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvplug.dtypes import Array

BLOCK_SIZE = 16
# What both benchmarks time unless told otherwise.
SHAPES = ((32, 8, 128), (9, 3, 64))
CONTEXT, PREFILL, ROUNDS = 4096, 2048, 9


@dataclass(frozen=True)
class Workload:
    """`queries` new tokens at the end of one float32 sequence of `context` tokens."""

    heads: int
    kv_heads: int
    size: int
    context: int
    queries: int

    @property
    def is_decode(self) -> bool:
        return self.queries == 1

    @property
    def cache_bytes(self) -> int:
        return 2 * self.context * self.kv_heads * self.size * 4

    @property
    def flops(self) -> int:
        """Of the two products, over the keys that the causal mask shows."""
        pairs = self.queries * self.context - self.queries * (self.queries - 1) // 2
        return 4 * pairs * self.heads * self.size

    @cached_property
    def query(self) -> Array:
        return self._normal(0, self.queries, self.heads)

    @cached_property
    def keys(self) -> Array:
        return self._normal(1, self.context, self.kv_heads)

    @cached_property
    def values(self) -> Array:
        return self._normal(2, self.context, self.kv_heads)

    def _normal(self, seed: int, tokens: int, heads: int) -> Array:
        return np.random.default_rng(seed).standard_normal((tokens, heads, self.size), np.float32)
