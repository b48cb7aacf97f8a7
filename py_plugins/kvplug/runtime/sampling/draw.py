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
    weights = np.empty(-(-len(logits) // GROUP) * GROUP, np.float32)
    surplus = 0.0  # the weight of the ties beyond the k-th, which top-p's total leaves out
    if 0 < params.top_k < len(logits):
        kept = _top_k(logits, params.top_k)
        weights.fill(0)
        weights[kept] = _weigh(logits[kept], max_logit, params.temperature)
        surplus = (len(kept) - params.top_k) * float(weights[kept].min())
    else:
        weights[len(logits) :] = 0
        _weigh(logits, max_logit, params.temperature, out=weights[: len(logits)])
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


def _weigh(logits: Array, max_logit: float, temperature: float, out: Array | None = None) -> Array:
    """Return the probabilities, scaled so that the largest is 1."""
    with np.errstate(over="ignore", under="ignore"):
        weights: Array = np.subtract(logits, max_logit, out=out)
        if temperature != 1:
            weights *= min(max(1 / float(temperature), MIN_SCALE), MAX_SCALE)
        np.exp(weights, out=weights)
    return weights


def _top_k(logits: Array, count: int) -> Array:
    """Return the likeliest tokens, with any that tie with the last of them."""
    # The k-th largest of some disjoint sets' maxima is a lower bound that leaves few candidates.
    whole = len(logits) // GROUP * GROUP
    bound = -np.inf
    if whole and count <= GROUP:
        bound = np.partition(logits[:whole].reshape(-1, GROUP).max(axis=0), -count)[-count]
    candidates = np.flatnonzero(logits >= bound)
    values = logits[candidates]
    kept: Array = candidates[values >= np.partition(values, -count)[-count]]
    return kept


def _group_sums(weights: Array) -> Array:
    sums: Array = np.einsum("ij->i", weights.reshape(-1, GROUP))  # twice as fast as `sum`
    return sums


def _gumbel_max(weights: Array, generator: np.random.Generator) -> int:
    """Return argmax(weight / Exp(1)).

    Unlike a search of the cumulative sum, it gives the same index under the different rounding of another batch, unless
    two nearly tie.
    """
    return int((weights / generator.standard_exponential(len(weights))).argmax())
