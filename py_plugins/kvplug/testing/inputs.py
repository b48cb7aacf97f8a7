"""Inputs for the ops. Whatever must never be read holds NaN, or an index out of range."""

from collections.abc import Sequence
from typing import Any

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
    live = [_visible(length, count, window) for length, count in zip(lengths, counts, strict=True)]
    table, caches = _paged(rng, live, lengths, block_size, [(heads[1], size) for size in sizes], cache or dtype)
    query = _packed(rng, sum(counts), padding, (heads[0], sizes[0]), dtype)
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


def mla_decode_inputs(
    lengths: Sequence[int], counts: Sequence[int] | None = None, *, heads: int = 4, size: int = 40, **options: Any
) -> Inputs:
    """Return MLADecode's inputs. `size` is that of a whole row, and the options are those of `attention_inputs`."""
    inputs = attention_inputs(lengths, counts, heads=(heads, 1), sizes=(size, 0), **options)
    del inputs["value_cache"]
    return {"q": inputs.pop("query"), "latent_cache": inputs.pop("key_cache"), **inputs}


def mla_prefill_inputs(
    lengths: Sequence[int],
    counts: Sequence[int] | None = None,
    *,
    offsets: Sequence[int] | None = None,
    heads: tuple[int, int] = (4, 4),
    sizes: tuple[int, int, int, int] = (32, 16, 32, 48),
    block_size: int = 16,
    dtype: DType = FLOAT32,
    cache: DType | None = None,
    window: int = 0,
    padding: int = 0,
) -> Inputs:
    """Return MLAPrefill's inputs, by default with a query for each key.

    `sizes` are those of k_nope, the rotary key, v and the latent.
    """
    rng = np.random.default_rng(0)
    nope_size, rotary_size, value_size, latent_size = sizes
    counts = lengths if counts is None else counts
    starts = offsets or [0] * len(lengths)
    live = [
        start + _visible(length, count, window) for length, count, start in zip(lengths, counts, starts, strict=True)
    ]
    ends = [start + length for start, length in zip(starts, lengths, strict=True)]
    table, (latent_cache,) = _paged(rng, live, ends, block_size, [(1, latent_size + rotary_size)], cache or dtype)
    latent_cache[..., :latent_size] = _poison(latent_cache.dtype)
    inputs = {
        "q": _packed(rng, sum(counts), padding, (heads[0], nope_size + rotary_size), dtype),
        "k_nope": _packed(rng, sum(lengths), padding, (heads[1], nope_size), dtype),
        "v": _packed(rng, sum(lengths), padding, (heads[1], value_size), dtype),
        "latent_cache": latent_cache,
        "block_table": table,
        "cu_seqlens_q": ints([0, *np.cumsum(counts)]),
        "cu_seqlens_k": ints([0, *np.cumsum(lengths)]),
    }
    return inputs | {"cache_offsets": ints(offsets)} if offsets else inputs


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
    outputs = rng.standard_normal((2, 5, 3, size)).astype(dtype)
    lses = 3 * rng.standard_normal((2, 5, 3), np.float32)
    return {"output_a": outputs[0], "lse_a": lses[0], "output_b": outputs[1], "lse_b": lses[1]}


def inside_buffer(rows: Array, offset: int, gap: int) -> tuple[Array, list[int]]:
    """Return a buffer of NaN that holds `[tokens, heads, size]` from `offset` on, with gaps, and their strides."""
    tokens, heads, size = rows.shape
    buffer = np.full((tokens, offset + heads * (size + gap)), np.nan, rows.dtype)
    buffer[:, offset:].reshape(tokens, heads, -1)[..., :size] = rows
    return buffer, [buffer.shape[1], size + gap, 1]


def far_into_pool(inputs: Inputs) -> Inputs:
    """Return the same step with its blocks after 4 GiB of others, which are untouched and so take no host memory.

    All its caches must have blocks of the same size.
    """
    far = dict(inputs)
    for name in [name for name in inputs if name.endswith("_cache")]:
        cache = inputs[name]
        skipped = 2**32 // cache[0].nbytes
        far[name] = np.zeros((skipped + len(cache), *cache.shape[1:]), cache.dtype)
        far[name][skipped:] = cache
    if "slot_mapping" in inputs:
        return far | {"slot_mapping": inputs["slot_mapping"] + skipped * cache.shape[1]}
    return far | {"block_table": inputs["block_table"] + skipped}


def _visible(length: int, count: int, window: int) -> Array:
    return np.arange(max(0, length - count - window + 1) if window else 0, length)


def _poison(dtype: DType) -> float:
    return 127 if dtype == INT8 else np.nan


def _packed(rng: np.random.Generator, rows: int, padding: int, shape: tuple[int, int], dtype: DType) -> Array:
    packed = rng.standard_normal((rows + padding, *shape)).astype(dtype)
    packed[rows:] = np.nan
    return packed


def _paged(
    rng: np.random.Generator,
    live: Sequence[Array],
    ends: Sequence[int],
    block_size: int,
    shapes: Sequence[tuple[int, int]],
    dtype: DType,
) -> tuple[Array, list[Array]]:
    """Return a shuffled block table, and a cache for each row shape that is filled only at the `live` positions."""
    pages = [-(-end // block_size) for end in ends]
    free = iter(rng.permutation(sum(pages) + 1))
    table = np.full((len(live), max(pages, default=0) + 1), 2**30, np.int32)
    table[::2] = -1
    caches = [np.full((sum(pages) + 1, block_size, *shape), _poison(dtype), dtype) for shape in shapes]
    for row, positions in zip(table, live, strict=True):
        page, offset = divmod(positions, block_size)
        row[np.unique(page)] = [next(free) for _ in np.unique(page)]
        for stored in caches:
            real = rng.standard_normal((len(page), *stored.shape[2:]))
            stored[row[page], offset] = stored_values(real, dtype, 0.03 if dtype == INT8 else 1)
    return table, caches
