"""Inputs for the ops. Whatever must never be read holds NaN, or an index out of range."""

import numpy as np

from kvplug.dtypes import FLOAT32, INT8, stored_values


def ints(values):
    return np.array(values, np.int32)


def attention_inputs(
    lengths,
    counts=None,
    *,
    heads=(4, 2),
    sizes=(32, 32),
    block_size=16,
    dtype=FLOAT32,
    cache=None,
    window=0,
    padding=0,
    seed=0,
):
    rng = np.random.default_rng(seed)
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
    return {
        "query": query,
        "key_cache": caches[0],
        "value_cache": caches[1],
        "block_table": table,
        "seq_lens": ints(lengths),
        "cu_seqlens_q": ints([0, *np.cumsum(counts)]),
    }


def counting_inputs(length, count=1):
    """One head whose scores are all 0 and whose value p is one-hot, so that an output row shows what was seen."""
    return {
        "query": np.zeros((count, 1, 8), np.float32),
        "key_cache": np.ones((1, length, 1, 8), np.float32),
        "value_cache": np.eye(length, dtype=np.float32).reshape(1, length, 1, length),
        "block_table": ints([[0]]),
        "seq_lens": ints([length]),
        "cu_seqlens_q": ints([0, count]),
    }


def write_inputs(tokens=5, *, heads=2, sizes=(24, 40), block_size=4, dtype=FLOAT32, cache=None, seed=0):
    rng = np.random.default_rng(seed)
    blocks = tokens // block_size + 2
    key, value = (rng.standard_normal((tokens, heads, size)).astype(dtype) for size in sizes)
    key_cache, value_cache = (np.full((blocks, block_size, heads, size), 7, cache or dtype) for size in sizes)
    slots = ints(rng.permutation(blocks * block_size)[:tokens])
    return {"key": key, "key_cache": key_cache, "slot_mapping": slots, "value": value, "value_cache": value_cache}


def merge_inputs(dtype=FLOAT32, size=21):
    rng = np.random.default_rng(0)
    outputs, lses = rng.standard_normal((2, 5, 3, size)).astype(dtype), 3 * rng.standard_normal((2, 5, 3), np.float32)
    return {"output_a": outputs[0], "lse_a": lses[0], "output_b": outputs[1], "lse_b": lses[1]}
