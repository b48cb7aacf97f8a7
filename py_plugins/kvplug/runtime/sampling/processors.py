"""Logits processors: what a request's options do to a row of logits before a token is sampled from it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from kvplug.dtypes import Array
from kvplug.runtime.sampling.params import SamplingParams


class LogitsProcessor(ABC):
    """Follows one sequence. It sees only the tokens that the sequence gets, so a rejected draft leaves no trace."""

    is_complete = False  # whether the sequence must end with the last token

    @abstractmethod
    def apply(self, logits: Array) -> None:
        """Change the next token's logits in place."""

    def accept(self, token: int) -> None:  # noqa: B027
        """Learn the sequence's new token."""


class LogitBias(LogitsProcessor):
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._tokens = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)

    def apply(self, logits: Array) -> None:
        logits[self._tokens] += self._biases


class RepetitionPenalty(LogitsProcessor):
    """As in transformers, it covers the prompt too."""

    def __init__(self, penalty: float, prompt: Iterable[int]) -> None:
        self._penalty = np.float32(penalty)
        self._tokens = np.fromiter(set(prompt), np.intp)

    def apply(self, logits: Array) -> None:
        seen = logits[self._tokens]
        logits[self._tokens] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)

    def accept(self, token: int) -> None:
        if token not in self._tokens:
            self._tokens = np.append(self._tokens, token)


class PresenceAndFrequencyPenalty(LogitsProcessor):
    """As in OpenAI's API, they cover only the completion."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence = presence
        self._frequency = frequency
        self._tokens = np.empty(0, np.intp)
        self._counts = np.empty(0, np.float32)

    def apply(self, logits: Array) -> None:
        logits[self._tokens] -= self._presence + self._frequency * self._counts

    def accept(self, token: int) -> None:
        if token not in self._tokens:
            self._tokens = np.append(self._tokens, token)
            self._counts = np.append(self._counts, np.float32(0))
        self._counts[self._tokens == token] += 1


class MinTokens(LogitsProcessor):
    def __init__(self, count: int, stop_tokens: Collection[int]) -> None:
        self._missing = count
        self._stop_tokens = list(stop_tokens)

    def apply(self, logits: Array) -> None:
        if self._missing > 0:
            logits[self._stop_tokens] = -np.inf

    def accept(self, token: int) -> None:
        self._missing -= 1


def processors_for(params: SamplingParams, prompt: list[int]) -> list[LogitsProcessor]:
    """Return new processors for one sequence, in transformers' order. A grammar's mask is not among them."""
    processors: list[LogitsProcessor] = []
    if params.logit_bias:
        processors.append(LogitBias(params.logit_bias))
    if params.repetition_penalty not in (None, 1):
        processors.append(RepetitionPenalty(params.repetition_penalty, prompt))
    if params.presence_penalty or params.frequency_penalty:
        presence = float(params.presence_penalty or 0)
        processors.append(PresenceAndFrequencyPenalty(presence, float(params.frequency_penalty or 0)))
    if params.min_tokens and params.stop_tokens:
        processors.append(MinTokens(params.min_tokens, params.stop_tokens))
    return processors
