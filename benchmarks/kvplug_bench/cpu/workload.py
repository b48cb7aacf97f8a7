"""The attention steps that are timed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, Array, DType

BLOCK_SIZE = 16
# What both benchmarks time unless told otherwise.
SHAPES = ((32, 8, 128), (9, 3, 64))
CONTEXT, PREFILL, ROUNDS = 4096, 2048, 9
CACHE_TYPES = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16, "int8": INT8, "fp8": FLOAT8}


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
class CpuWorkload(Workload):
    """The same for each of `batch` sequences, over a cache of any type."""

    batch: int = 1
    cache: str = "float32"
    kind: str = "decode"  # or drafts, prefill, write

    @property
    def shape(self) -> str:
        return f"{self.heads}/{self.kv_heads}/{self.size}"

    @property
    def title(self) -> str:
        return f"{self.kind} {self.shape}, {self.batch} x {self.context}, {self.cache}"

    @property
    def activation(self) -> DType:
        return BFLOAT16 if (self.kind, self.cache) == ("prefill", "bfloat16") else FLOAT32

    @property
    def cache_bytes(self) -> int:
        return self.batch * super().cache_bytes // 4 * CACHE_TYPES[self.cache].itemsize

    @property
    def flops(self) -> int:
        return 0 if self.kind == "write" else self.batch * super().flops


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
    cache: str = "float32"

    @property
    def kind(self) -> str:
        return "layer" if self.is_decode else "prefill"

    @property
    def shape(self) -> str:
        return "MLA"

    @property
    def is_decode(self) -> bool:
        return self.queries == 1

    @property
    def title(self) -> str:
        return (
            f"MLA {'layer decode' if self.is_decode else 'prefill'}, {self.heads} heads at {self.context}, {self.cache}"
        )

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
    def cache_bytes(self) -> int:
        """With the layer's weights, which a step reads as well."""
        return 4 * (self.weights + self.context * self.row_size)

    @property
    def flops(self) -> int:
        if self.is_decode:
            return 2 * (self.weights + self.context * self.heads * (self.row_size + self.latent_size))
        return self.context * (self.context + 1) * self.heads * (self.key_size + self.value_size)
