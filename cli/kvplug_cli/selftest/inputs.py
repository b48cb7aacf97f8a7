"""Inputs for the ops. Whatever must never be read holds NaN, or an index out of range."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from kvplug.dtypes import FLOAT32, INT8, Array, DType, stored_values

Inputs = dict[str, Array]


def ints(values: ArrayLike) -> Array:
    return np.array(values, np.int32)


def attention_inputs(
    lengths: Sequence[int],
    counts: Sequence[int] | None = None,
    *,
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (32, 32),
    block_size: int = 16,
    dtype: DType = FLOAT32,
    cache: DType | None = None,
    window: int = 0,
    padding: int = 0,
    tree_words: int = 0,
) -> Inputs:
    rng = np.random.default_rng(0)
    counts = [1] * len(lengths) if counts is None else counts
    pages = [-(-length // block_size) for length in lengths]
    free = iter(rng.permutation(sum(pages) + 1))
    table = np.full((len(lengths), max(pages, default=0) + 1), 2**30, np.int32)
    table[::2] = -1
    cache = cache or dtype
    caches = [
        np.full((sum(pages) + 1, block_size, heads[1], size), 127 if cache == INT8 else np.nan, cache) for size in sizes
    ]
    for row, length, count in zip(table, lengths, counts, strict=True):
        page, offset = divmod(np.arange(max(0, length - count - window + 1) if window else 0, length), block_size)
        row[np.unique(page)] = [next(free) for _ in np.unique(page)]
        for stored in caches:
            real = rng.standard_normal((len(page), *stored.shape[2:]))
            stored[row[page], offset] = stored_values(real, cache, 0.03 if cache == INT8 else 1)
    query = rng.standard_normal((sum(counts) + padding, heads[0], sizes[0])).astype(dtype)
    query[sum(counts) :] = np.nan
    inputs = {
        "query": query,
        "key_cache": caches[0],
        "value_cache": caches[1],
        "block_table": table,
        "seq_lens": ints(lengths),
        "cu_seqlens_q": ints([0, *np.cumsum(counts)]),
    }
    if tree_words:
        # Not only trees: any bits must work, and those past a token's own must be ignored.
        inputs["tree_mask"] = ints(rng.integers(-(2**31), 2**31, (len(query), tree_words)))
    return inputs


def write_inputs(
    tokens: int = 5,
    *,
    heads: int = 2,
    sizes: tuple[int, int] = (24, 40),
    block_size: int = 4,
    dtype: DType = FLOAT32,
    cache: DType | None = None,
) -> Inputs:
    rng = np.random.default_rng(0)
    blocks = tokens // block_size + 2
    key, value = (rng.standard_normal((tokens, heads, size)).astype(dtype) for size in sizes)
    key_cache, value_cache = (np.full((blocks, block_size, heads, size), 7, cache or dtype) for size in sizes)
    slots = ints(rng.permutation(blocks * block_size)[:tokens])
    return {"key": key, "key_cache": key_cache, "slot_mapping": slots, "value": value, "value_cache": value_cache}


def merge_inputs(dtype: DType = FLOAT32, size: int = 21) -> Inputs:
    rng = np.random.default_rng(0)
    outputs, lses = rng.standard_normal((2, 5, 3, size)).astype(dtype), 3 * rng.standard_normal((2, 5, 3), np.float32)
    return {"output_a": outputs[0], "lse_a": lses[0], "output_b": outputs[1], "lse_b": lses[1]}


def inside_buffer(rows: Array, offset: int, gap: int) -> tuple[Array, list[int]]:
    """A buffer of NaN with `[tokens, heads, size]` in it, from `offset` on and with gaps, and the strides."""
    tokens, heads, size = rows.shape
    buffer = np.full((tokens, offset + heads * (size + gap)), np.nan, rows.dtype)
    buffer[:, offset:].reshape(tokens, heads, -1)[..., :size] = rows
    return buffer, [buffer.shape[1], size + gap, 1]
