"""Checking a caller's prompts and options, and turning them into sequences."""

from collections import abc
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from kvplug.backends.base import Limits
from kvplug.errors import CacheTooSmallError, InputError, KvplugError
from kvplug.model.folder import TOKENIZER, Manifest
from kvplug.runtime.sampling.params import Options, SamplingParams
from kvplug.runtime.sampling.sampler import Sampler
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.text.messages import Message, is_message
from kvplug.runtime.text.stream import TextStream
from kvplug.runtime.text.tokenizer import Tokenizer

Prompt = str | abc.Sequence[Message] | abc.Sequence[int]


@dataclass(frozen=True)
class InputProcessor:
    """Refuses whatever an engine with these limits could never run. Any thread may use it."""

    folder: Path
    manifest: Manifest
    limits: Limits
    tokenizer: Tokenizer | None = None

    def read_options(self, options: Options) -> SamplingParams:
        """Return the options with their defaults, `stop` as a list, and every token that ends a sequence."""
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{min(unknown)} is not an option. They are: {', '.join(Options.__annotations__)}.")
        params = SamplingParams(**options)
        stops = [params.stop] if isinstance(params.stop, str) else as_list("stop", params.stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise InputError("stop", f"is {params.stop!r}, but must hold strings that are not empty.")
        # A control token has no text in the output, so a stop string that spells one stands for the token.
        controls = self._require_tokenizer().control_tokens(stops) if stops else []
        ends = (
            self.manifest.stop_tokens
            if params.stop_tokens is None
            else self._token_ids("stop_tokens", params.stop_tokens)
        )
        return replace(params, stop=stops, stop_tokens={*ends, *controls})

    def encode(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        """Return the prompt's token ids, once it is known to fit the context and the cache."""
        tokens = self._tokenize(prompt, params.chat)
        if not tokens:
            raise InputError("prompt", "is empty.")
        if len(tokens) > (context := self.manifest.max_context):
            raise InputError("prompt", f"has {len(tokens)} tokens, but the model's context is {context}.")
        if len(tokens) > self.limits.max_context:
            raise InputError(
                "prompt",
                f"has {len(tokens)} tokens, but the engine takes {self.limits.max_context}.",
                "Build it with a larger --max-context.",
            )
        tokens = self._token_ids("prompt", tokens)
        needed = self._max_cached(tokens, params)
        capacity = self.limits.max_blocks * self.limits.block_size
        if needed > capacity:
            raise CacheTooSmallError(
                "prompt", f"needs a cache of {needed} tokens, but there can be at most {capacity}.", self.limits.remedy
            )
        return tokens

    def make_sequences(self, prompt: list[int], params: SamplingParams, index: int, repeats: int = 0) -> list[Sequence]:
        """Return a sequence for each sample of request `index`. `repeats` counts this prompt's earlier samples."""
        return [
            Sequence(
                tokens=list(prompt),
                num_prompt_tokens=len(prompt),
                max_cached=self._max_cached(prompt, params),
                sampler=Sampler(params, prompt, repeats + sample),
                text_stream=TextStream(self.tokenizer, prompt, params.stop) if self.tokenizer else None,
                request_index=index,
                sample_index=sample,
            )
            for sample in range(params.samples)
        ]

    def _max_cached(self, prompt: list[int], params: SamplingParams) -> int:
        # The last new token is never fed back, so it needs no slot.
        return min(len(prompt) + int(params.max_new_tokens) - 1, self.limits.max_context)

    def _tokenize(self, prompt: Prompt, chat: bool | None) -> list[Any]:
        if isinstance(prompt, str):
            tokenizer = self._require_tokenizer()
            as_chat = tokenizer.template is not None if chat is None else chat
            return tokenizer.encode_chat([{"role": "user", "content": prompt}]) if as_chat else tokenizer.encode(prompt)
        items = as_list("prompt", prompt, "A conversation or a list of token ids is one prompt: put it in a list.")
        if not (items and isinstance(items[0], abc.Mapping)):
            return items
        if not all(map(is_message, items)):
            raise InputError(
                "prompt",
                "has a bad message. Each needs a string 'role' and a string 'content', or as its content a list of "
                "parts like {'type': 'text', 'text': 'Hello'}.",
            )
        return self._require_tokenizer().encode_chat(items)

    def _token_ids(self, name: str, given: object) -> list[int]:
        tokens = as_list(name, given)
        last = self.manifest.vocab_size - 1
        for token in tokens:
            if not (isinstance(token, Integral) and 0 <= int(token) <= last):
                raise InputError(name, f"holds {token!r}, but a token id must be an integer from 0 to {last}.")
        return list(map(int, tokens))

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise KvplugError(f"{self.folder} has no {TOKENIZER}, so the model takes token ids only.")
        return self.tokenizer


def as_list(name: str, items: Any, remedy: str = "") -> list[Any]:
    if isinstance(items, abc.Mapping | bytes) or not isinstance(items, abc.Iterable):
        raise InputError(name, f"is of type {type(items).__name__}, but must be a list.", remedy)
    return list(items)
