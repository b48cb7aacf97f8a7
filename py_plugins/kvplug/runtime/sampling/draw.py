"""Drawing a token from a row of logits, in a few passes over it and without sorting."""

import numpy as np

from kvplug.dtypes import Array
from kvplug.runtime.sampling.params import SamplingParams

GROUP = 256  # tokens
MIN_SCALE = float(np.finfo(np.float32).tiny)
MAX_SCALE = float(np.finfo(np.float32).max)


def draw(logits: Array, max_logit: float, params: SamplingParams, generator: np.random.Generator) -> int:
    """Draw among the tokens that top-k, then top-p and then min-p keep. Those that tie with the last are kept too.

    Top-p's cut-off is never computed. If the drawn token lies outside the nucleus, so does every token that is no
    likelier, and the draw is repeated without them. That takes at most 1 + ln(1 / top_p) draws on average.
    """
    weights = _weights(logits, max_logit, params.temperature)
    surplus = _keep_top_k(weights, logits, params.top_k) if 0 < params.top_k < len(logits) else 0.0
    sums = _group_sums(weights)
    nucleus = params.top_p * (sums.sum(dtype=np.float64) - surplus)
    if params.min_p:
        weights *= weights >= np.float32(params.min_p)
        sums = _group_sums(weights)
    while True:
        # Drawing a group, and then a token in it, takes some hundred random numbers and not one for each token.
        first = GROUP * _gumbel_max(sums, generator)
        token = first + _gumbel_max(weights[first : first + GROUP], generator)
        if params.top_p == 1 or weights[token] == 1:
            return token
        weights *= weights > weights[token]
        sums = _group_sums(weights)
        if sums.sum(dtype=np.float64) < nucleus:
            return token


def _weights(logits: Array, max_logit: float, temperature: float) -> Array:
    """Return the probabilities, scaled so that the largest is 1, and padded to whole groups."""
    padded = np.empty(-(-len(logits) // GROUP) * GROUP, np.float32)
    padded[len(logits) :] = 0
    weights = padded[: len(logits)]
    with np.errstate(over="ignore", under="ignore"):
        np.subtract(logits, max_logit, out=weights)
        if temperature != 1:
            weights *= min(max(1 / float(temperature), MIN_SCALE), MAX_SCALE)
        np.exp(weights, out=weights)
    return padded


def _keep_top_k(weights: Array, logits: Array, top_k: int) -> float:
    """Zero the other weights. Return the weight of the ties beyond the k-th, which top-p's total leaves out."""
    # The k-th largest of some groups' maxima is a lower bound that leaves few candidates.
    whole = len(logits) // GROUP * GROUP
    bound = -np.inf
    if whole and top_k <= GROUP:
        bound = np.partition(logits[:whole].reshape(-1, GROUP).max(axis=0), -top_k)[-top_k]
    candidates = np.flatnonzero(logits >= bound)
    values = logits[candidates]
    kept = candidates[values >= np.partition(values, -top_k)[-top_k]]
    kept_weights = weights[kept]
    weights.fill(0)
    weights[kept] = kept_weights
    return (len(kept) - top_k) * float(kept_weights.min())


def _group_sums(weights: Array) -> Array:
    sums: Array = np.einsum("ij->i", weights.reshape(-1, GROUP))  # twice as fast as `sum`
    return sums


def _gumbel_max(weights: Array, generator: np.random.Generator) -> int:
    """Return argmax(weight / Exp(1)).

    Unlike a search of the cumulative sum, it gives the same index under the different rounding of another batch, unless
    two nearly tie.
    """
    return int((weights / generator.standard_exponential(len(weights))).argmax())
