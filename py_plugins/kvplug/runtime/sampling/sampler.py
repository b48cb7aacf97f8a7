"""Sampling a sequence's next token from its logits."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import InputError, NonFiniteLogitsError
from kvplug.model.sampling import RowResult, RowSettings, Sample
from kvplug.runtime.sampling.draw import draw
from kvplug.runtime.sampling.params import SamplingParams
from kvplug.runtime.sampling.processors import LogitsProcessor


class Sampler:
    """Samples the tokens of one sequence, or says how a GPU should, with random numbers of its own.

    With a seed, a prompt draws the same numbers in any batch. `repeat` tells apart the sequences that have the same
    prompt and seed.
    """

    def __init__(
        self, params: SamplingParams, prompt: list[int], repeat: int = 0, processors: Sequence[LogitsProcessor] = ()
    ) -> None:
        self.params = params
        self.processors = processors
        entropy = None if params.seed is None else _entropy(int(params.seed), prompt, repeat)
        self._seeds = np.random.SeedSequence(entropy)
        self.generator = np.random.default_rng(self._seeds)
        # Whether a GPU must hand over this sequence's logits, and not sample from them.
        self.needs_logits = bool(processors or (params.min_p and params.temperature) or params.logprobs is not None)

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
        check_finite(result.max_logit)
        return result.token

    def sample(self, logits: Array) -> int:
        """Sample a token. The logits are left as they are."""
        best = int(logits.argmax())  # the first NaN, if there is one
        check_finite(logits[best])
        if self.processors:
            logits = logits.copy()
            for processor in self.processors:
                processor.apply(logits)
            best = int(logits.argmax())
            if logits[best] == -np.inf:
                raise InputError(self.params.constraint or "min_tokens", "allows no token that the model can give.")
            check_finite(logits[best])
        return draw(logits, logits[best], self.params, self.generator) if self.params.temperature else best

    def accept(self, token: int) -> bool:
        """Tell the processors the sequence's new token. Return whether the sequence must end with it."""
        for processor in self.processors:
            processor.accept(token)
        return any(processor.is_complete for processor in self.processors)


def check_finite(max_logit: float) -> None:
    if not math.isfinite(max_logit):
        raise NonFiniteLogitsError(f"The model gave a logit of {max_logit}.")


def _entropy(seed: int, prompt: list[int], repeat: int) -> Array:
    """Return the 32-bit words that NumPy would make of a list. It converts a list slowly, and holds the GIL."""
    seed_words = [(seed >> shift) % 2**32 for shift in range(0, seed.bit_length() or 1, 32)]
    return np.array([*seed_words, repeat, len(prompt), *prompt], np.uint32)
