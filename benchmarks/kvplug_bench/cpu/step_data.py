"""A step's data, in the layouts that the implementations need."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from kvplug.dtypes import FLOAT8, INT8, Array, DType
from kvplug.memory import PAGE_BYTES, aligned_zeros
from kvplug_bench.cpu.workload import CACHE_TYPES, CpuWorkload, LatentWorkload
from kvplug_bench.workload import BLOCK_SIZE, shuffled_blocks

INT8_SCALE = 1 / 32
# A sequence's rows repeat after this many blocks, since drawing gigabytes would take longer than timing them.
PERIOD = 61
HUGE_PAGE_BYTES = 2 << 20


@lru_cache(maxsize=4)
def exact_normal(seed: int, shape: tuple[int, ...]) -> Array:
    """Return normal float32 values that every cache type holds exactly, so that all implementations should agree."""
    rounded = (np.arange(-120, 121) * INT8_SCALE).astype(FLOAT8).astype(np.float32)
    steps = np.random.default_rng(seed).standard_normal(shape, np.float32) / INT8_SCALE
    values: Array = rounded.take((steps + 120.5).astype(np.intp), mode="clip")
    return values


def stored(real: Array, dtype: DType) -> Array:
    return (real / INT8_SCALE if dtype == INT8 else real).astype(dtype, copy=False)


def repeated(array: Array, *counts: int) -> Array:
    """Return copies along new leading axes, each in memory of its own."""
    copies = aligned_zeros((*counts, *array.shape), array.dtype)
    copies.view(np.uint8)[...] = np.ascontiguousarray(array).view(np.uint8)
    return copies


def touch_interleaved(arrays: Sequence[Array]) -> None:
    """Fault in the pages of untouched zeros. Some stretches of memory are a tenth slower, so each array gets a mix."""
    flat = [array.reshape(-1).view(np.uint8) for array in arrays]
    for start in range(0, max(map(len, flat)), HUGE_PAGE_BYTES):
        for each in flat:
            each[start : start + HUGE_PAGE_BYTES : PAGE_BYTES] = 0


@dataclass(frozen=True)
class Dense:
    """A step with unpaged caches, which is what the peers read."""

    query: Array  # float32 [batch, queries, heads, size]
    keys: Array  # [copies, batch, kv_heads, context, size]
    values: Array

    @cached_property
    def transposed_values(self) -> Array:
        """The values as llama.cpp stores them for its matmul route."""
        copies, batch, kv_heads, context, size = self.values.shape
        sequence = aligned_zeros((kv_heads, size, context), self.values.dtype)
        for start in range(0, context, 64):  # a slab stays in the CPU's cache
            sequence[..., start : start + 64] = self.values[0, 0, :, start : start + 64].swapaxes(1, 2)
        return repeated(sequence, copies, batch)


@dataclass(frozen=True)
class StepData:
    """A step's inputs. Each sequence has its own queries, and its own copy of the same keys and values."""

    work: CpuWorkload
    copies: int = 1
    spare_blocks: int = 0
    has_peers: bool = False

    @cached_property
    def query(self) -> Array:
        """The queries, `[batch, queries, heads, size]`."""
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
        caches, _ = self._buffers
        for rows, cache in zip(self._stored_periods, caches, strict=True):
            rows.reshape(-1, *cache.shape[2:]).take(pages, axis=0, out=cache[0], mode="clip")
            cache[0].reshape(-1, *rows.shape[1:])[slots] = 0
            cache[1:].view(np.uint8)[...] = cache[0].view(np.uint8)
        return caches

    @cached_property
    def dense(self) -> Dense:
        work = self.work
        caches = []
        for rows, cache in zip(self._stored_periods, self._buffers[1], strict=True):
            rows.swapaxes(0, 1).take(np.arange(work.context) % len(rows), axis=1, out=cache[0], mode="clip")
            cache[1:].view(np.uint8)[...] = cache[0].view(np.uint8)
            caches.append(cache.reshape(self.copies, work.batch, *cache.shape[1:]))
        return Dense(self.query, *caches)

    @cached_property
    def _buffers(self) -> tuple[list[Array], list[Array]]:
        """Zeros for the paged caches, and for the dense ones, which take no memory unless they are used."""
        work = self.work
        blocks = self.blocks[0].size + self.spare_blocks
        dtype = CACHE_TYPES[work.cache]
        paged = [aligned_zeros((self.copies, blocks, BLOCK_SIZE, work.kv_heads, work.size), dtype) for _ in "kv"]
        dense = [aligned_zeros((self.copies * work.batch, work.kv_heads, work.context, work.size), dtype) for _ in "kv"]
        if self.has_peers:
            touch_interleaved(paged + dense)
        return paged, dense

    @property
    def _periods(self) -> list[Array]:
        return [exact_normal(seed, (PERIOD * BLOCK_SIZE, self.work.kv_heads, self.work.size)) for seed in (1, 2)]

    @cached_property
    def _stored_periods(self) -> list[Array]:
        return [stored(rows, CACHE_TYPES[self.work.cache]) for rows in self._periods]


class LatentPrompt:
    """The inputs of MLAPrefill for one prompt."""

    def __init__(self, work: LatentWorkload) -> None:
        self.work = work
        self.q = self._normal(0, work.heads, work.key_size)
        self.k_nope = self._normal(1, work.heads, work.nope_size)
        self.v = self._normal(2, work.heads, work.value_size)
        self.rows = self._normal(3, 1, work.row_size)

    @cached_property
    def dense(self) -> Dense:
        """The same step with the rotary keys joined to the others, for which the peers are not charged."""
        keys = np.concatenate([self.k_nope, self.rows[..., self.work.latent_size :].repeat(self.work.heads, 1)], axis=2)
        return Dense(self.q[None].astype(np.float32), *(repeated(rows.swapaxes(0, 1), 1, 1) for rows in (keys, self.v)))

    def _normal(self, seed: int, heads: int, size: int) -> Array:
        return exact_normal(seed, (self.work.context, heads, size)).astype(CACHE_TYPES[self.work.cache])
