"""What the ops' NumPy references share: attention in float64, a token at a time, and reading strided inputs."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from kvplug.dtypes import Array
from kvplug.ops.schema import Call

# (sequence, some of its key indices) -> those keys and values, each [seen, kv_heads, size]
Gather = Callable[[int, Array], tuple[Array, Array]]


def exact_attention(
    call: Call, queries: Array, gather: Gather, lengths: Sequence[int], cu_seqlens_q: Array, tree_mask: Array | None
) -> list[Array]:
    given = call.attributes
    tokens, heads, key_size = queries.shape
    scale = key_size**-0.5 if given["scale"] is None else given["scale"]
    sinks = np.array(given.get("sinks") or [-np.inf] * heads)
    output = np.zeros(np.array(call.outputs[0].shape))
    lse = np.full((tokens, heads), -np.inf)

    for b, (length, (first, end)) in enumerate(zip(lengths, pairwise(cu_seqlens_q.tolist()), strict=True)):
        count = end - first
        tree = None if tree_mask is None else tree_mask[first:end]
        visible = visibility(count, length, given["window"], tree) if given["causal"] else np.ones((count, length))
        for token, sees in enumerate(visible, first):
            keys, values = gather(b, np.flatnonzero(sees))
            output[token], lse[token] = attend(queries[token], keys, values, scale, given.get("softcap", 0), sinks)
    return [output, lse] if given["return_lse"] else [output]


def cache_rows(cache: Array, blocks: Array, positions: Array) -> Array:
    page, row = divmod(positions, cache.shape[1])
    return np.asarray(cache[blocks[page], row])


def strided_rows(buffer: Array, heads: int, size: int, strides: Sequence[int] | None, offset: int) -> Array:
    """Read `[tokens, heads, size]` out of a larger buffer. Without strides, the buffer has that shape already."""
    if strides is None:
        return buffer
    t, h, d = np.ogrid[: len(buffer), :heads, :size]
    return np.asarray(buffer.reshape(-1)[offset + t * strides[0] + h * strides[1] + d])


def visibility(count: int, length: int, window: int, tree_mask: Array | None) -> Array:
    """Return the `[count, length]` mask of the keys that each query token of a causal sequence sees."""
    past = max(length - count, 0)
    sees = np.tri(count, dtype=bool)
    if tree_mask is not None and count <= 32 * tree_mask.shape[1]:
        j = np.arange(count)
        sees &= (tree_mask[:, j // 32] >> j % 32 & 1).astype(bool)
    visible = np.hstack([np.ones((count, past), bool), sees])
    if window:
        own_position = past + np.tril(sees, -1).sum(axis=1)
        key_position = np.concatenate([np.arange(past), own_position])
        visible &= key_position > own_position[:, None] - window
    # With more queries than keys, the first queries have no key of their own.
    return visible[:, past + count - length :]


def attend(query: Array, keys: Array, values: Array, scale: float, softcap: float, sinks: Array) -> tuple[Array, Array]:
    """Return one token's output and lse, from the `[seen, kv_heads, size]` rows that it sees."""
    kv_heads = keys.shape[1]
    scores = scale * query.reshape(kv_heads, len(query) // kv_heads, -1) @ keys.transpose(1, 2, 0)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    lse = np.logaddexp.reduce(np.concatenate([scores, sinks.reshape(kv_heads, -1, 1)], axis=2), axis=2, keepdims=True)
    return (np.exp(scores - lse) @ values.transpose(1, 0, 2)).reshape(len(query), -1), lse.ravel()
