"""Structured output: masking the tokens that a JSON schema, a regular expression or a grammar does not allow.

llguidance does the work, and is imported only when a request needs it.
"""

from collections.abc import Collection
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers

from kvplug.dtypes import Array
from kvplug.errors import InputError, first_line
from kvplug.runtime.sampling.grammar_source import brief, grammar_text
from kvplug.runtime.sampling.processors import LogitsProcessor
from kvplug.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

STAND_IN_STOP = "<|kvplug:stop|>"


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_tokens = list(stop_tokens)
        self.vocabulary = cache(self._load_vocabulary)

    def compile(self, name: str, source: Any) -> "LLMatcher":
        """Return a matcher at the start of the field `name` of `SamplingParams`. Most of the work frees the GIL."""
        from llguidance import LLMatcher, LLParserLimits

        grammar = grammar_text(name, source)
        try:
            matcher = LLMatcher(self.vocabulary(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        except ValueError as error:
            raise InputError(name, f"cannot be used: {brief(str(error))}") from None
        matcher.compute_bitmask()  # some faults show only in a mask
        if matcher.is_error():
            raise InputError(name, f"cannot be used: {brief(matcher.get_error())}")
        return matcher

    def _load_vocabulary(self) -> "LLTokenizer":
        """Build llguidance's trie of the tokens, which holds the GIL for up to a second."""
        from llguidance import LLTokenizer

        text = self._tokenizer.to_json()
        stop_tokens = list(filter(self._tokenizer.has_token, self._stop_tokens))
        if not stop_tokens:  # llguidance needs one, and would take any token for it
            extended = tokenizers.Tokenizer.from_str(text)
            extended.add_special_tokens([STAND_IN_STOP])
            text = extended.to_str()
            stop_tokens = [extended.get_vocab()[STAND_IN_STOP]]
        size = max(self._vocab_size, self._tokenizer.vocab_size(), max(stop_tokens) + 1)
        try:
            return LLTokenizer(text, n_vocab=size, eos_token=stop_tokens)
        except ValueError as error:
            problem = f"structured output needs a byte-level or byte-fallback tokenizer ({first_line(error)})"
            raise ValueError(problem) from None


class GrammarMask(LogitsProcessor):
    """Leaves only the tokens that the grammar allows next."""

    def __init__(self, name: str, start: "LLMatcher") -> None:
        self._name = name
        self._start = start  # shared by the request's sequences
        self._matcher: LLMatcher | None = None  # copied at the first token, so that a queued sequence holds none

    def apply(self, logits: Array) -> None:
        self._matcher = self._matcher or self._start.deep_copy()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check(self._matcher)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        # 1 - 1 / x is 0 or -inf. Without a branch for each token, it is several times as fast as `np.where`.
        with np.errstate(divide="ignore"):
            logits += 1 - np.reciprocal(allowed, dtype=np.float32)

    def accept(self, token: int) -> None:
        assert self._matcher, "a token is sampled under the mask"
        # A matcher can learn only from its mask that nothing may follow. The token is then a stop token.
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)
        self._check(self._matcher)
        self.is_complete = self._matcher.is_stopped()

    def _check(self, matcher: "LLMatcher") -> None:
        if matcher.is_error():
            raise InputError(self._name, f"failed in the middle of the answer: {brief(matcher.get_error())}")
