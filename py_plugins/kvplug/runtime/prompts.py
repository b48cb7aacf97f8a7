"""Checking what a caller asks for, and turning prompts into tokens."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from kvplug.errors import KvplugError, check_number
from kvplug.model.folder import TOKENIZER, Manifest
from kvplug.runtime.sampling import Sampling
from kvplug.runtime.text.conversation import LostMessage
from kvplug.runtime.text.messages import Message, is_message
from kvplug.runtime.text.tokenizer import FarTooLong, Tokenizer

Prompt = str | Sequence[Message] | Sequence[int]
MAX_SAMPLES = 1024


class Options(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    stop: str | Sequence[str]
    stop_tokens: Collection[int] | None
    chat: bool | None
    samples: int


class Rules(NamedTuple):
    """Options that passed their checks."""

    max_new_tokens: int
    max_context: int
    sampling: Sampling
    stops: Sequence[str]
    stop_tokens: Collection[int]
    tokenizer: Tokenizer | None
    chat: bool | None
    samples: int

    def max_cached(self, prompt: Sequence[int]) -> int:
        """The last new token is never fed back, so it needs no place."""
        return min(len(prompt) + self.max_new_tokens - 1, self.max_context)


class PromptReader:
    def __init__(self, folder: Path, manifest: Manifest, max_context: int) -> None:
        self._folder, self._manifest, self._max_context = folder, manifest, max_context
        has_tokenizer = (folder / TOKENIZER).exists()
        self.tokenizer = Tokenizer(folder, manifest.special_tokens, manifest.max_context) if has_tokenizer else None

    def read_options(self, options: Options) -> Rules:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{min(unknown)} is not an option. They are: {', '.join(Options.__annotations__)}.")
        return self.rules(**options)

    def rules(
        self,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        stop_tokens: Collection[int] | None = None,
        chat: bool | None = None,
        samples: int = 1,
    ) -> Rules:
        check_number("max_new_tokens", max_new_tokens, Integral, 1)
        check_number("samples", samples, Integral, 1, MAX_SAMPLES)
        sampling = Sampling(temperature, top_k, top_p, seed)
        stops = [stop] if isinstance(stop, str) else listed("stop", stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise KvplugError(f"stop is {stop!r}, but must hold strings that are not empty.")
        # A control token has no text in an answer, so a stop string that spells one stands for the token.
        controls = self._require_tokenizer().control_tokens(stops) if stops else []
        ends = self._manifest.stop_tokens if stop_tokens is None else self._token_ids("stop_tokens", stop_tokens)
        return Rules(
            int(max_new_tokens), self._max_context, sampling, stops, {*ends, *controls}, self.tokenizer, chat, samples
        )

    def encode(self, name: str, prompt: Prompt, chat: bool | None) -> list[int]:
        context = self._manifest.max_context
        try:
            items = self._tokenized(name, prompt, chat)
        except FarTooLong:
            raise KvplugError(f"{name} has over {2 * context} tokens, but the model's context is {context}.") from None
        except LostMessage as error:
            raise KvplugError(f"In {name}, {error}") from None
        if not items:
            raise KvplugError(f"{name} is empty.")
        if len(items) > context:
            raise KvplugError(f"{name} has {len(items)} tokens, but the model's context is {context}.")
        if len(items) > self._max_context:
            raise KvplugError(
                f"{name} has {len(items)} tokens, but the engine takes {self._max_context}. "
                "Build it with a larger --max-context."
            )
        return self._token_ids(name, items)

    def _tokenized(self, name: str, prompt: Prompt, chat: bool | None) -> list[Any]:
        if isinstance(prompt, str):
            tokenizer = self._require_tokenizer()
            as_chat = tokenizer.template is not None if chat is None else chat
            items: list[Any] = [{"role": "user", "content": prompt}] if as_chat else tokenizer.encode(prompt)
        else:
            items = listed(name, prompt)
        if items and isinstance(items[0], Mapping):
            if not all(map(is_message, items)):
                raise KvplugError(
                    f"Each message of {name} needs a string 'role' and a string 'content', or as its content a list "
                    "of parts like {'type': 'text', 'text': 'Hello'}."
                )
            return self._require_tokenizer().encode_chat(items)
        return items

    def _token_ids(self, name: str, tokens: object) -> list[int]:
        ids = listed(name, tokens)
        for token in ids:
            check_number(f"A token id in {name}", token, Integral, 0, self._manifest.vocab_size - 1)
        return list(map(int, ids))

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise KvplugError(f"{self._folder} has no {TOKENIZER}, so the model takes token ids only.")
        return self.tokenizer


def listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, Mapping | bytes) or not isinstance(items, Iterable):
        hint = " A conversation or a list of token ids is one prompt: put it in a list." * name.startswith("prompt ")
        raise KvplugError(f"{name} is of type {type(items).__name__}, but must be a list.{hint}")
    return list(items)
