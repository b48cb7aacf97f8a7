"""Sampling a sequence's next token from its logits."""

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import NonFiniteLogitsError
from kvplug.runtime.sampling.params import SamplingParams


class Sampler:
    """Samples the tokens of one sequence, with a random generator of its own.

    With a seed, a prompt draws the same numbers in any batch. `repeat` tells apart the sequences that have the same
    prompt and seed.
    """

    def __init__(self, params: SamplingParams, prompt: list[int], repeat: int = 0) -> None:
        self.params = params
        entropy = None if params.seed is None else _entropy(int(params.seed), prompt, repeat)
        self.generator = np.random.default_rng(entropy)

    def sample(self, logits: Array) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not np.isfinite(logits[best]):
            raise NonFiniteLogitsError(f"The model gave a logit of {logits[best]}.")
        if not self.params.temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self.params.temperature)
        if self.params.top_k or self.params.top_p < 1:
            weights[weights < _cutoff(weights, self.params.top_k, self.params.top_p)] = 0
        # Gumbel-max sampling: argmax(p / Exp(1)). Unlike a search of the cumulative sum, it gives the same token
        # under the different rounding of another batch, unless two tokens nearly tie.
        return int((weights / self.generator.standard_exponential(len(weights))).argmax())


def _cutoff(weights: Array, top_k: int, top_p: float) -> float:
    """Return the smallest weight that top-k and then top-p keep."""
    ranked = np.sort(weights)[::-1][: top_k or None]
    cumulative = np.cumsum(ranked)
    return float(ranked[np.searchsorted(cumulative, top_p * cumulative[-1])])


def _entropy(seed: int, prompt: list[int], repeat: int) -> Array:
    """Return the 32-bit words that NumPy would make of a list. It converts a list slowly, and holds the GIL."""
    seed_words = [(seed >> shift) % 2**32 for shift in range(0, seed.bit_length() or 1, 32)]
    return np.array([*seed_words, repeat, len(prompt), *prompt], np.uint32)
