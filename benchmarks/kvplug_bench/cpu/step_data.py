"""A step's data, in the layouts that the contestants need."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from kvplug.dtypes import FLOAT8, INT8, Array, DType
from kvplug.memory import PAGE_BYTES, aligned_zeros
from kvplug_bench.cpu.workload import BLOCK_SIZE, CACHE_TYPES, CpuWorkload

INT8_SCALE = 1 / 32
# A sequence's rows repeat after this many blocks, since drawing gigabytes would take longer than timing them.
PERIOD = 61
HUGE_PAGE_BYTES = 2 << 20


@lru_cache(maxsize=4)
def exact_normal(seed: int, shape: tuple[int, ...]) -> Array:
    """Float32 values that every cache type holds exactly, so that all contestants have the same result to give."""
    rounded = (np.arange(-120, 121) * INT8_SCALE).astype(FLOAT8).astype(np.float32)
    steps = np.random.default_rng(seed).standard_normal(shape, np.float32) / INT8_SCALE
    values: Array = rounded.take((steps + 120.5).astype(np.intp), mode="clip")
    return values


def stored(real: Array, dtype: DType) -> Array:
    return (real / INT8_SCALE if dtype == INT8 else real).astype(dtype, copy=False)


def repeated(array: Array, *counts: int) -> Array:
    """Copies along new leading axes, each in memory of its own."""
    copies = aligned_zeros((*counts, *array.shape), array.dtype)
    copies.view(np.uint8)[...] = np.ascontiguousarray(array).view(np.uint8)
    return copies


def claim_in_turns(arrays: Sequence[Array]) -> None:
    """Gives untouched zeros their memory. Some stretches of it are a tenth slower than others, so all get a mix."""
    flat = [array.reshape(-1).view(np.uint8) for array in arrays]
    for start in range(0, max(map(len, flat)), HUGE_PAGE_BYTES):
        for each in flat:
            each[start : start + HUGE_PAGE_BYTES : PAGE_BYTES] = 0


def shuffled_blocks(context: int, batch: int = 1, spare_blocks: int = 0) -> tuple[Array, Array]:
    """Each sequence's blocks, and the slot of each of its tokens."""
    used = batch * -(-context // BLOCK_SIZE)
    table = np.random.default_rng(0).permutation(used + spare_blocks)[:used].astype(np.int32).reshape(batch, -1)
    positions = np.arange(context, dtype=np.int32)
    return table, table[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


@dataclass(frozen=True)
class Dense:
    """What the peers read."""

    query: Array  # float32 [batch, queries, heads, size]
    keys: Array  # [copies, batch, kv_heads, context, size]
    values: Array

    @cached_property
    def transposed_values(self) -> Array:
        """As llama.cpp stores them for its matmul route."""
        copies, batch, kv_heads, context, size = self.values.shape
        sequence = aligned_zeros((kv_heads, size, context), self.values.dtype)
        for start in range(0, context, 64):  # a slab stays in the CPU's cache
            sequence[..., start : start + 64] = self.values[0, 0, :, start : start + 64].swapaxes(1, 2)
        return repeated(sequence, copies, batch)


@dataclass(frozen=True)
class StepData:
    """The sequences have queries of their own and the same keys and values, each in memory of its own."""

    work: CpuWorkload
    copies: int = 1
    spare_blocks: int = 0
    has_peers: bool = False

    @cached_property
    def query(self) -> Array:
        """`[batch, queries, heads, size]`"""
        return exact_normal(0, (self.work.batch, self.work.queries, self.work.heads, self.work.size))

    @cached_property
    def blocks(self) -> tuple[Array, Array]:
        """The table, and the slots of the step's tokens."""
        table, slots = shuffled_blocks(self.work.context, self.work.batch, self.spare_blocks)
        return table, slots[:, -self.work.queries :].ravel()

    @cached_property
    def new_rows(self) -> list[Array]:
        """The step's keys and values: float32 `[tokens, kv_heads, size]`."""
        positions = np.tile(np.arange(self.work.context)[-self.work.queries :], self.work.batch)
        return [rows.take(positions, axis=0, mode="wrap") for rows in self._periods]

    @cached_property
    def paged(self) -> list[Array]:
        """Keys and values, `[copies, blocks, block_size, kv_heads, size]`. The step's rows are yet to be written."""
        table, slots = self.blocks
        pages = np.zeros(table.size + self.spare_blocks, np.intp)
        pages[table] = np.arange(table.shape[1]) % PERIOD
        caches, _ = self._room
        for rows, cache in zip(self._stored_periods, caches, strict=True):
            rows.reshape(-1, *cache.shape[2:]).take(pages, axis=0, out=cache[0], mode="clip")
            cache[0].reshape(-1, *rows.shape[1:])[slots] = 0
            cache[1:].view(np.uint8)[...] = cache[0].view(np.uint8)
        return caches

    @cached_property
    def dense(self) -> Dense:
        work, caches = self.work, []
        for rows, cache in zip(self._stored_periods, self._room[1], strict=True):
            rows.swapaxes(0, 1).take(np.arange(work.context) % len(rows), axis=1, out=cache[0], mode="clip")
            cache[1:].view(np.uint8)[...] = cache[0].view(np.uint8)
            caches.append(cache.reshape(self.copies, work.batch, *cache.shape[1:]))
        return Dense(self.query, *caches)

    @cached_property
    def _room(self) -> tuple[list[Array], list[Array]]:
        """For the paged caches, and for the dense ones, which take no memory unless they are used."""
        work, blocks = self.work, self.blocks[0].size + self.spare_blocks
        shapes = (
            (self.copies, blocks, BLOCK_SIZE, work.kv_heads),
            (self.copies * work.batch, work.kv_heads, work.context),
        )
        paged, dense = ([aligned_zeros((*shape, work.size), CACHE_TYPES[work.cache]) for _ in "kv"] for shape in shapes)
        if self.has_peers:
            claim_in_turns(paged + dense)
        return paged, dense

    @property
    def _periods(self) -> list[Array]:
        return [exact_normal(seed, (PERIOD * BLOCK_SIZE, self.work.kv_heads, self.work.size)) for seed in (1, 2)]

    @cached_property
    def _stored_periods(self) -> list[Array]:
        return [stored(rows, CACHE_TYPES[self.work.cache]) for rows in self._periods]
