"""Attention steps to time on a GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, Array, DType, stored_values
from kvplug.errors import KvplugError
from kvplug.ops import reference
from kvplug_bench.cpu.workload import BLOCK_SIZE, CONTEXT, PREFILL, SHAPES, Workload

BATCHES = (1, 8, 34, 64)  # 34 sequences of 8 KV heads just overfill an H100
DRAFT_TOKENS = 8


@dataclass(frozen=True)
class BatchWorkload(Workload):
    """`batch` sequences. They hold the same values, each in memory of its own."""

    batch: int = 1
    cache: DType = FLOAT16
    activation: DType = FLOAT16

    @property
    def variant(self) -> Variant:
        return Variant("XQAAttention", self.activation, self.cache, self.size, self.size)

    @property
    def attributes(self) -> dict[str, Any]:
        return {}

    @property
    def value_size(self) -> int:
        return self.size

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.batch * self.queries, self.heads, self.value_size

    @property
    def title(self) -> str:
        kind = "decode" if self.is_decode else "prefill" if self.queries == self.context else f"{self.queries} drafts"
        cache = "" if self.cache == FLOAT16 else f", {self.cache}"
        return f"{kind} {self.heads}/{self.kv_heads}/{self.size}, {self.batch} x {self.context}{cache}"

    @property
    def cache_bytes(self) -> int:
        return 2 * self.batch * self.context * self.kv_heads * self.size * self.cache.itemsize

    @property
    def moved_bytes(self) -> int:
        return self.cache_bytes + self.batch_query.nbytes // self.size * (self.size + self.value_size)

    @property
    def flops(self) -> int:
        return self.batch * super().flops // (2 * self.size) * (self.size + self.value_size)

    @property
    def pages(self) -> int:
        return -(-self.context // BLOCK_SIZE)

    @cached_property
    def batch_query(self) -> Array:
        return self._normal(0, self.batch * self.queries, self.heads).astype(self.activation)

    @cached_property
    def paged_caches(self) -> list[Array]:
        """One sequence's keys and values. A pool repeats them for each sequence of each copy."""
        return [self.paged(self.keys), self.paged(self.values)]

    def paged(self, rows: Array) -> Array:
        cache = np.zeros((self.pages, BLOCK_SIZE, *rows.shape[1:]), self.cache)
        page, row = divmod(np.arange(self.context), BLOCK_SIZE)
        cache[self._page_order[page], row] = stored_values(rows, self.cache)
        return cache

    def block_table(self, copy: int) -> Array:
        sequences = np.arange(copy * self.batch, (copy + 1) * self.batch)
        return (sequences[:, None] * self.pages + self._page_order).astype(np.int32)

    @property
    def seq_lens(self) -> Array:
        return np.full(self.batch, self.context, np.int32)

    @property
    def cu_seqlens_q(self) -> Array:
        return np.arange(self.batch + 1, dtype=np.int32) * self.queries

    def check(self, output: Array) -> None:
        """The last token of the first sequence and of the last one, against plain attention over whole keys."""
        if not self.agree(output[[self.queries - 1, -1]], self._expected):
            raise KvplugError("kvplug's output differs from the reference.")

    def agree(self, found: Array, expected: Array) -> bool:
        """Within the rounding of the output and of the softmax's weights."""
        found, expected = found.astype(np.float32), expected.astype(np.float32)
        tolerance = 3e-3 * (8 if self.activation == BFLOAT16 else 1)  # it has three bits fewer
        return bool(np.abs(found - expected).max() <= tolerance * np.abs(expected).max())

    @cached_property
    def _expected(self) -> Array:
        indices = (np.stack([self._page_order] * 2), [self.context] * 2, [0, 1, 2])
        caches = [self.paged(rows) for rows in (self.keys, self.values)]
        queries = self.batch_query[[self.queries - 1, -1]]
        return reference("XQAAttention", queries, *caches, *(np.array(index, np.int32) for index in indices))[0]

    @cached_property
    def _page_order(self) -> Array:
        return np.random.default_rng(0).permutation(self.pages)


def workloads(
    shapes: Sequence[tuple[int, int, int]] = (),
    context: int = CONTEXT,
    prefill: int = PREFILL,
    batches: Sequence[int] = (),
) -> Iterator[BatchWorkload]:
    batches = batches or BATCHES
    for shape in shapes or SHAPES:
        decode = BatchWorkload(*shape, context, 1)
        yield from (replace(decode, batch=batch) for batch in batches)
        yield replace(decode, context=8 * context)
        yield replace(decode, batch=max(batches), cache=FLOAT8)
        yield replace(decode, batch=max(batches), queries=min(DRAFT_TOKENS, context))
        yield replace(decode, context=prefill, queries=prefill)
