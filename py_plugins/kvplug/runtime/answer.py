"""One sample of a prompt: choosing its tokens, and telling its caller."""

from collections.abc import Callable
from time import perf_counter

from kvplug.dtypes import Array
from kvplug.errors import KvplugError, RequestError
from kvplug.runtime.prompts import Rules
from kvplug.runtime.request import Request
from kvplug.runtime.results import Chunk, FinishReason, Stats
from kvplug.runtime.text.stream import TextStream


class Answer(Request):
    def __init__(
        self,
        prompt: list[int],
        rules: Rules,
        send: Callable[[Chunk | RequestError], object],
        *,
        index: int,
        sample: int,
        repeat: int,
    ) -> None:
        """`repeat` tells apart the answers that have the same prompt and seed."""
        super().__init__(prompt, rules.max_cached(prompt))
        self._rules, self._send, self._index, self._sample = rules, send, index, sample
        self._generator = rules.sampling.generator(prompt, repeat)
        self._text = TextStream(rules.tokenizer, prompt, rules.stops) if rules.tokenizer else None
        self._prompt_tokens = len(prompt)
        self._added_at, self._first_token_seconds = perf_counter(), 0.0

    def take(self, logits: Array) -> None:
        token = self._rules.sampling.pick(logits, self._generator)
        try:
            self._append(token)
        except KeyboardInterrupt:
            # Its tokens, its text and what was sent may no longer agree.
            self.fail(KvplugError("It was interrupted in the middle of a token."))
            raise

    def fail(self, error: Exception) -> None:
        if not self.finished:
            self.finished = True
            self._send(RequestError(self._index, error))

    def _append(self, token: int) -> None:
        is_stop, is_full = token in self._rules.stop_tokens, len(self.tokens) == self.max_cached
        text = ""
        if self._text:
            text = self._text.push([] if is_stop else [token], last=is_stop or is_full)
            is_stop = is_stop or self._text.stopped
        reason: FinishReason | None = "stop" if is_stop else "length" if is_full else None
        if len(self.tokens) == self._prompt_tokens:
            self._first_token_seconds = perf_counter() - self._added_at
        self.tokens.append(token)
        self._send(Chunk(self._index, token, text, reason, self._sample, self._stats() if reason else None))
        if reason:
            self.finished = True

    def _stats(self) -> Stats:
        new_tokens, seconds = len(self.tokens) - self._prompt_tokens, perf_counter() - self._added_at
        return Stats(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self.hits or 0,
            new_tokens=new_tokens,
            drafted=self.drafted,
            accepted=self.accepted,
            first_token_seconds=self._first_token_seconds,
            seconds=seconds,
            tokens_per_second=(new_tokens - 1) / (seconds - self._first_token_seconds) if new_tokens > 1 else 0.0,
        )
