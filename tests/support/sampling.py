"""What sampling should give, by sorting in float64, with the kernel's random numbers."""

import numpy as np

from kvplug.model.sampling import Sample


def philox(counter, key):
    """Philox4x32-10, on arrays of 32-bit words."""
    a, b, c, d = np.broadcast_arrays(*map(np.uint64, counter))
    for index in range(10):
        low, high = ((word + index * step) % 2**32 for word, step in zip(key, (0x9E3779B9, 0xBB67AE85), strict=True))
        from_a, from_c = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (from_c >> 32) ^ b ^ low, from_c % 2**32, (from_a >> 32) ^ d ^ high, from_a % 2**32
    return a, b, c, d


def exponentials(row, size):
    """Each token's Exp(1) variate, for a row's key and position."""
    a, b, c, d = philox((np.arange((size + 1) // 2), row.position, 0, 0), (row.key % 2**32, row.key >> 32))
    return -np.log1p(np.stack([a << 32 | b, c << 32 | d], axis=1).ravel()[:size] / -(2.0**64))


def kept_weights(logits, row):
    """The weights that top-k and then top-p leave."""
    with np.errstate(over="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits.max()) / row.temperature)
    if row.top_k or row.top_p < 1:
        ranked = np.sort(weights)[::-1][: row.top_k or None]
        cumulative = np.cumsum(ranked)
        weights[weights < ranked[np.searchsorted(cumulative, row.top_p * cumulative[-1])]] = 0
    return weights


def reference_sample(logits, row):
    logits = logits[: row.vocab_size]
    best = int(logits.argmax())
    sample = Sample(best, float(logits[best]))
    if not np.isfinite(logits[best]):
        return sample
    if row.top_two:
        weights = np.exp(logits.astype(np.float64) - logits[best])
        second = int(np.argsort(-logits, kind="stable")[1])
        return Sample(best, sample.max_logit, 1 / weights.sum(), second, weights[second] / weights.sum())
    if not row.temperature:
        return sample
    return sample._replace(token=int((kept_weights(logits, row) / exponentials(row, len(logits))).argmax()))
