"""Log-probabilities of the model's own distribution, before any processor or temperature."""

import math

import numpy as np

from kvplug.dtypes import Array
from kvplug.runtime.results import Logprob
from kvplug.runtime.sampling.sampler import check_finite
from kvplug.runtime.text.tokenizer import Tokenizer


def logprob_of(token: int, logits: Array, alternatives: int, tokenizer: Tokenizer | None) -> Logprob:
    """Return the token's log-probability, with those of the likeliest tokens."""
    max_logit = float(logits.max())
    check_finite(max_logit)
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - max_logit
        log_total = math.log(np.exp(weights, out=weights).sum())

    def entry(token: int, top: tuple[Logprob, ...] = ()) -> Logprob:
        raw = tokenizer.token_bytes(token) if tokenizer else b""
        return Logprob(token, float(logits[token]) - max_logit - log_total, raw.decode(errors="replace"), raw, top)

    return entry(token, tuple(map(entry, _likeliest(logits, alternatives))))


def _likeliest(logits: Array, count: int) -> list[int]:
    """Return the likeliest tokens in order. Of tokens that tie, the lowest comes first, as in greedy decoding."""
    count = min(count, len(logits))
    if count <= 1:
        return [int(logits.argmax())] if count else []
    candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return [int(token) for token in candidates[np.argsort(-logits[candidates], kind="stable")[:count]]]
