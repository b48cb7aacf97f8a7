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
    def title(self) -> str:
        return f"{'decode' if self.is_decode else 'prefill'} {self.heads}/{self.kv_heads}/{self.size} at {self.context}"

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


@dataclass(frozen=True)
class LatentWorkload:
    """The same with latent attention: a prompt's attention alone, or one token through a whole attention layer.

    The sizes are DeepSeek-V2-Lite's.
    """

    context: int
    queries: int
    heads: int = 16
    nope_size: int = 128
    rotary_size: int = 64
    value_size: int = 128
    latent_size: int = 512
    hidden_size: int = 2048

    @property
    def is_decode(self) -> bool:
        return self.queries == 1

    @property
    def title(self) -> str:
        return f"{'MLA layer decode' if self.is_decode else 'MLA prefill'}, {self.heads} heads at {self.context}"

    @property
    def key_size(self) -> int:
        return self.nope_size + self.rotary_size

    @property
    def row_size(self) -> int:
        return self.latent_size + self.rotary_size

    @property
    def weights(self) -> int:
        """Of the layer's projections."""
        outer = self.hidden_size * (self.heads * (self.key_size + self.value_size) + self.row_size)
        return outer + self.latent_size * self.heads * (self.nope_size + self.value_size)

    @property
    def layer_bytes(self) -> int:
        return 4 * (self.weights + self.context * self.row_size)

    @property
    def flops(self) -> int:
        if self.is_decode:
            return 2 * (self.weights + self.context * self.heads * (self.row_size + self.latent_size))
        return self.context * (self.context + 1) * self.heads * (self.key_size + self.value_size)
