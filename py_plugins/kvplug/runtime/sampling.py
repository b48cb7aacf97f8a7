"""Choosing the next token."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import NonFiniteLogitsError, check_number


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, Real, 0)
        check_number("top_k", self.top_k, Integral, 0)
        check_number("top_p", self.top_p, Real, 0, 1)
        if self.seed is not None:
            check_number("seed", self.seed, Integral, 0)

    def generator(self, prompt: Sequence[int], repeat: int) -> np.random.Generator:
        """A seeded prompt draws the same numbers in any batch, and its repeats in a batch draw others."""
        if self.seed is None:
            return np.random.default_rng()
        # The 32-bit words that NumPy would make of a list. It takes those one by one, which holds up other threads.
        seed = int(self.seed)
        words = [(seed >> shift) % 2**32 for shift in range(0, seed.bit_length() or 1, 32)]
        return np.random.default_rng(np.array([*words, repeat, len(prompt), *prompt], np.uint32))

    def pick(self, logits: Array, generator: np.random.Generator) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not np.isfinite(logits[best]):
            raise NonFiniteLogitsError(f"The model gave a logit of {logits[best]}.")
        if not self.temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self.temperature)
        weights[weights < self._least_weight(weights)] = 0
        # A race of exponential clocks. Unlike a search of the running sum, it is not upset by the rounding
        # that another batch brings, unless two tokens nearly tie.
        return int((weights / generator.standard_exponential(len(weights))).argmax())

    def _least_weight(self, weights: Array) -> float:
        if not self.top_k and self.top_p == 1:
            return 0
        ranked = np.sort(weights)[::-1][: self.top_k or None]
        running = np.cumsum(ranked)
        return float(ranked[np.searchsorted(running, self.top_p * running[-1])])
