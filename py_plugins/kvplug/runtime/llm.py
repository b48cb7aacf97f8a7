"""`kvplug.LLM`: prompts in, text out."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from kvplug.errors import KvplugError, check_number
from kvplug.folder import TOKENIZER
from kvplug.runtime.backends import open_model
from kvplug.runtime.batch import Request, run_batch
from kvplug.runtime.chat import Message
from kvplug.runtime.pools import Pools
from kvplug.runtime.sampling import Sampling
from kvplug.runtime.text_stream import TextStream
from kvplug.runtime.tokenizer import Tokenizer

Prompt = str | Sequence[Message] | Sequence[int]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Chunk:
    """One new token of the answer to `prompts[index]`. `text` may be empty, and then comes with a later token."""

    index: int
    token: int
    text: str
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class Completion:
    """An answer. A stop token is the last of `tokens`, but neither it nor a stop string is part of `text`."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason


class Options(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    stop: str | Sequence[str]
    stop_tokens: Collection[int] | None
    chat: bool | None


class LLM:
    """Generates text with a model folder that `kvplug export` made. Calls that overlap share only the weights."""

    def __init__(self, model: str | os.PathLike[str], *, threads: int | None = None, backend: str = "cpu") -> None:
        """`backend` is "cpu" or "cuda" for ONNX Runtime, or "trt" for the engine that `kvplug build` made."""
        self._folder = Path(model)
        self._model = open_model(self._folder, backend, threads)
        self._pools = Pools(self._model, keep=backend != "cpu")
        self._max_context = self._pools.limits.max_context
        has_tokenizer = (self._folder / TOKENIZER).exists()
        self._tokenizer = Tokenizer(self._folder, self._model.manifest.special_tokens) if has_tokenizer else None

    def generate(self, prompts: str | Sequence[Prompt], **options: Unpack[Options]) -> list[Completion]:
        """One completion for each prompt, in their order. The options are those of `stream`."""
        answers: dict[int, list[Chunk]] = {}
        for chunk in self.stream(prompts, **options):
            answers.setdefault(chunk.index, []).append(chunk)
        return [
            Completion(
                text="".join(chunk.text for chunk in chunks),
                tokens=[chunk.token for chunk in chunks],
                finish_reason=chunks[-1].finish_reason or "length",
            )
            for _, chunks in sorted(answers.items())
        ]

    def stream(
        self,
        prompts: str | Sequence[Prompt],
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        stop_tokens: Collection[int] | None = None,
        chat: bool | None = None,
    ) -> Iterator[Chunk]:
        """Yield tokens as they are made, those of different prompts interleaved. Bad input raises at the call.

        Args:
            prompts: Each is a string, a list of `{"role": ..., "content": ...}` messages, or a list of token ids.
            max_new_tokens: An answer also ends where the model's context does.
            temperature: 0 picks the likeliest token.
            top_k: Sample among this many tokens. 0: all.
            top_p: Sample among the likeliest tokens that together have this probability.
            seed: Makes sampling repeatable.
            stop: Strings that end an answer.
            stop_tokens: Token ids that end an answer. None: the model's own.
            chat: Whether a string is a user's message. None: if the model has a chat template.
        """
        check_number("max_new_tokens", max_new_tokens, Integral, 1)
        sampling = Sampling(temperature, top_k, top_p, seed)
        stops = [stop] if isinstance(stop, str) else _listed("stop", stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise KvplugError(f"stop is {stop!r}, but must hold strings that are not empty.")
        # A control token has no text in an answer, so a stop string that spells one stands for the token.
        controls = self._require_tokenizer().control_tokens(stops) if stops else []
        ends = self._model.manifest.stop_tokens if stop_tokens is None else self._token_ids("stop_tokens", stop_tokens)
        requests = []
        for index, prompt in enumerate([prompts] if isinstance(prompts, str) else _listed("prompts", prompts)):
            tokens = self._encode(f"prompt {index}", prompt, chat)
            # The last new token is never fed back, so it needs no place.
            requests.append(Request(index, tokens, min(len(tokens) + max_new_tokens - 1, self._max_context)))
        return self._run(requests, sampling, stops, {*ends, *controls})

    def _run(
        self, requests: Sequence[Request], sampling: Sampling, stops: Sequence[str], stop_tokens: Collection[int]
    ) -> Iterator[Chunk]:
        decode = self._tokenizer.decode if self._tokenizer else lambda tokens: ""
        repeats: Counter[tuple[int, ...]] = Counter()
        generators, texts = [], []
        for request in requests:
            prompt = tuple(request.tokens)
            generators.append(sampling.generator(prompt, repeats[prompt]))
            repeats[prompt] += 1
            texts.append(TextStream(decode, prompt, stops))

        for request, logits in run_batch(self._pools, requests):
            token, stream = sampling.pick(logits, generators[request.index]), texts[request.index]
            request.tokens.append(token)
            is_stop, is_full = token in stop_tokens, request.cached == request.max_cached
            text = stream.push([] if is_stop else [token], last=is_stop or is_full)
            reason: FinishReason | None = "stop" if is_stop or stream.stopped else "length" if is_full else None
            request.finished = reason is not None
            yield Chunk(request.index, token, text, reason)

    def _encode(self, name: str, prompt: Prompt, chat: bool | None) -> list[int]:
        if isinstance(prompt, str):
            tokenizer = self._require_tokenizer()
            as_chat = tokenizer.template is not None if chat is None else chat
            items: list[Any] = [{"role": "user", "content": prompt}] if as_chat else tokenizer.encode(prompt)
        else:
            items = _listed(name, prompt)
        if items and isinstance(items[0], Mapping):
            if not all(_is_message(item) for item in items):
                raise KvplugError(f"Each message of {name} needs a string 'role' and a string 'content'.")
            items = self._require_tokenizer().encode_chat(items)
        if not items:
            raise KvplugError(f"{name} is empty.")
        if len(items) > self._model.manifest.max_context:
            raise KvplugError(
                f"{name} has {len(items)} tokens, but the model's context is {self._model.manifest.max_context}."
            )
        if len(items) > self._max_context:
            raise KvplugError(
                f"{name} has {len(items)} tokens, but the engine takes {self._max_context}. "
                "Build it with a larger --max-context."
            )
        return self._token_ids(name, items)

    def _token_ids(self, name: str, tokens: object) -> list[int]:
        listed = _listed(name, tokens)
        for token in listed:
            check_number(f"A token id in {name}", token, Integral, 0, self._model.manifest.vocab_size - 1)
        return list(map(int, listed))

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise KvplugError(f"{self._folder} has no {TOKENIZER}, so the model takes token ids only.")
        return self._tokenizer


def _listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, Mapping | bytes) or not isinstance(items, Iterable):
        hint = " A conversation or a list of token ids is one prompt: put it in a list." * name.startswith("prompt ")
        raise KvplugError(f"{name} is of type {type(items).__name__}, but must be a list.{hint}")
    return list(items)


def _is_message(item: object) -> bool:
    return isinstance(item, Mapping) and all(isinstance(item.get(key), str) for key in ("role", "content"))
