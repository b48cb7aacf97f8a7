"""Sampling a sequence's next token from its logits."""

import math
from functools import cached_property

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import NonFiniteLogitsError
from kvplug.model.sampling import RowResult, RowSettings, Sample
from kvplug.runtime.sampling.params import SamplingParams


class Sampler:
    """Samples the tokens of one sequence, or says how a GPU should, with random numbers of its own.

    With a seed, a prompt draws the same numbers in any batch. `repeat` tells apart the sequences that have the same
    prompt and seed.
    """

    def __init__(self, params: SamplingParams, prompt: list[int], repeat: int = 0) -> None:
        self.params = params
        entropy = None if params.seed is None else _entropy(int(params.seed), prompt, repeat)
        self._seeds = np.random.SeedSequence(entropy)
        self.generator = np.random.default_rng(self._seeds)
        self.needs_logits = False  # whether a GPU must hand over this sequence's logits, and not sample from them

    def settings(self, position: int) -> RowSettings:
        """Return how a GPU should sample the token at this position."""
        params = self.params
        key = self._key if params.temperature else 0
        return RowSettings(
            params.temperature, params.top_k, params.top_p, key, position, needs_logits=self.needs_logits
        )

    @cached_property
    def _key(self) -> int:
        return int(self._seeds.generate_state(1, np.uint64)[0])

    def token_from(self, result: RowResult) -> int:
        """Return the token that a GPU sampled, or sample one from logits."""
        if not isinstance(result, Sample):
            return self.sample(result)
        _check_finite(result.max_logit)
        return result.token

    def sample(self, logits: Array) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        _check_finite(logits[best])
        if not self.params.temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self.params.temperature)
        if self.params.top_k or self.params.top_p < 1:
            weights[weights < _cutoff(weights, self.params.top_k, self.params.top_p)] = 0
        # Gumbel-max sampling: argmax(p / Exp(1)). Unlike a search of the cumulative sum, it gives the same token
        # under the different rounding of another batch, unless two tokens nearly tie.
        return int((weights / self.generator.standard_exponential(len(weights))).argmax())


def _check_finite(max_logit: float) -> None:
    if not math.isfinite(max_logit):
        raise NonFiniteLogitsError(f"The model gave a logit of {max_logit}.")


def _cutoff(weights: Array, top_k: int, top_p: float) -> float:
    """Return the smallest weight that top-k and then top-p keep."""
    ranked = np.sort(weights)[::-1][: top_k or None]
    cumulative = np.cumsum(ranked)
    return float(ranked[np.searchsorted(cumulative, top_p * cumulative[-1])])


def _entropy(seed: int, prompt: list[int], repeat: int) -> Array:
    """Return the 32-bit words that NumPy would make of a list. It converts a list slowly, and holds the GIL."""
    seed_words = [(seed >> shift) % 2**32 for shift in range(0, seed.bit_length() or 1, 32)]
    return np.array([*seed_words, repeat, len(prompt), *prompt], np.uint32)
