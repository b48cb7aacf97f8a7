"""Attention steps to time on a GPU."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import BFLOAT16, FLOAT16, Array, DType, stored_values
from kvplug.errors import KvplugError
from kvplug.ops import reference
from kvplug.testing.inputs import ints
from kvplug_bench.workload import BLOCK_SIZE, Workload, shuffled_blocks


@dataclass(frozen=True)
class GpuWorkload(Workload):
    """A step of XQAAttention, with its data. Each sequence has its own copy of the same keys and values."""

    cache: DType = FLOAT16
    activation: DType = FLOAT16

    @property
    def variant(self) -> Variant:
        return Variant("XQAAttention", self.activation, self.cache, self.size, self.size)

    @property
    def value_size(self) -> int:
        return self.variant.value_size

    @property
    def attributes(self) -> dict[str, Any]:
        return {}

    @property
    def rows(self) -> int:
        """The number of query rows that share a KV head in one sequence."""
        return self.queries * self.heads // self.kv_heads

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.batch * self.queries, self.heads, self.value_size

    @property
    def title(self) -> str:
        family = "MLA " if self.variant.op.startswith("MLA") else ""
        several = "prefill" if self.queries == self.context else f"{self.queries} drafts"
        cache = "" if self.cache == FLOAT16 else f", {self.cache}"
        return f"{family}{'decode' if self.is_decode else several} {self.sizes}{cache}"

    @property
    def cache_bytes(self) -> int:
        return self.cache_elements * self.cache.itemsize

    @property
    def moved_bytes(self) -> int:
        return self.cache_bytes + self.batch_query.nbytes // self.size * (self.size + self.value_size)

    @property
    def pages(self) -> int:
        return -(-self.context // BLOCK_SIZE)

    @cached_property
    def batch_query(self) -> Array:
        return self._normal(0, self.batch * self.queries, self.heads).astype(self.activation)

    @cached_property
    def keys(self) -> Array:
        return self._normal(1, self.context, self.kv_heads)

    @cached_property
    def values(self) -> Array:
        return self._normal(2, self.context, self.kv_heads)[..., : self.value_size]

    @cached_property
    def paged_caches(self) -> list[Array]:
        """One sequence's keys and values. A pool repeats them for each sequence of each copy."""
        return [self.paged(self.keys), self.paged(self.values)]

    def paged(self, rows: Array) -> Array:
        cache = np.zeros((self.pages, BLOCK_SIZE, *rows.shape[1:]), self.cache)
        _, slots = shuffled_blocks(self.context)
        cache.reshape(-1, *rows.shape[1:])[slots[0]] = stored_values(rows, self.cache)
        return cache

    def block_table(self, copy: int) -> Array:
        table, _ = shuffled_blocks(self.context)
        sequences = np.arange(copy * self.batch, (copy + 1) * self.batch, dtype=np.int32)
        return table + sequences[:, None] * self.pages

    def check(self, output: Array) -> None:
        """Compare the last token of the first sequence and of the last one with the reference."""
        if not self.agree(output[[self.queries - 1, -1]], self._expected):
            raise KvplugError("kvplug's output differs from the reference.")

    def agree(self, found: Array, expected: Array) -> bool:
        """Return whether two outputs are equal but for the rounding of the output and of the softmax's weights."""
        expected = expected.astype(np.float32)
        tolerance = 3e-3 * (8 if self.activation == BFLOAT16 else 1)  # it has three bits fewer
        return bool(np.abs(found.astype(np.float32) - expected).max() <= tolerance * np.abs(expected).max())

    @cached_property
    def _expected(self) -> Array:
        caches = [self.paged(rows) for rows in (self.keys, self.values)]
        queries = self.batch_query[[self.queries - 1, -1]]
        table = self.block_table(0)[[0, 0]]
        return reference("XQAAttention", queries, *caches, table, ints([self.context] * 2), ints([0, 1, 2]))[0]

    def _normal(self, seed: int, tokens: int, heads: int) -> Array:
        return np.random.default_rng(seed).standard_normal((tokens, heads, self.size), np.float32)
