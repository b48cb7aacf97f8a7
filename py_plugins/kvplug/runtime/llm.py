"""`kvplug.LLM`: prompts in, text out."""

import os
from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path
from threading import Lock
from typing import Unpack

from kvplug.backends.base import Model
from kvplug.backends.registry import open_model
from kvplug.errors import KvplugError, check_number
from kvplug.model.folder import TOKENIZER, is_model_folder
from kvplug.runtime.batch import Batch
from kvplug.runtime.engine import Engine
from kvplug.runtime.prompts import Options, Prompt, PromptReader, listed
from kvplug.runtime.results import Chunk, Completion
from kvplug.runtime.speculative.draft_model import DraftModel
from kvplug.runtime.speculative.drafts import DEFAULT_DRAFTS, LOOKUP, MAX_DRAFTS, Drafter
from kvplug.runtime.speculative.lookup import PromptLookup
from kvplug.runtime.text.tokenizer import Tokenizer
from kvplug.runtime.turns import Turns

# A lock for each process, since one that a child inherits may be held for ever.
_reloading: dict[int, Lock] = {}


class LLM:
    """Generates text with a model folder. All calls, in any threads, share its steps and its prefix cache."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        threads: int | None = None,
        backend: str = "cpu",
        cache_tokens: int | None = None,
        draft: str | os.PathLike[str] | None = None,
        draft_tokens: int = DEFAULT_DRAFTS,
    ) -> None:
        """
        Args:
            backend: "cpu" or "cuda" for ONNX Runtime, or "trt" for the engine that `kvplug build` made.
            cache_tokens: The size of the cache. None: it grows with the requests.
            draft: For speculative decoding: "lookup", or the folder of a smaller model with the same tokens.
            draft_tokens: The most drafts for one sequence in one step.
        """
        check_number("draft_tokens", draft_tokens, Integral, 1, MAX_DRAFTS)
        if draft not in (None, LOOKUP) and not (isinstance(draft, str | os.PathLike) and is_model_folder(Path(draft))):
            raise KvplugError(f"draft is {draft!r}, but must be {LOOKUP!r} or a model folder.")
        target = open_model(Path(model), backend, threads)
        self._reader = PromptReader(Path(model), target.manifest, target.limits.max_context)
        if draft is not None and draft != LOOKUP:
            _check_same_tokens(self._reader.tokenizer, Path(draft))
            draft = Path(draft).absolute()
        self._folder = Path(model).absolute()
        self._manifest = target.manifest
        self._backend = backend
        self._threads = threads
        self._cache_tokens = cache_tokens
        self._draft = draft
        self._draft_tokens = int(draft_tokens)
        self._start(target)

    def generate(self, prompts: str | Sequence[Prompt], **options: Unpack[Options]) -> list[Completion]:
        """A completion for each sample of each prompt, in their order. The options are those of `stream`."""
        answers: dict[tuple[int, int], list[Chunk]] = {}
        for chunk in self.stream(prompts, **options):
            answers.setdefault((chunk.index, chunk.sample), []).append(chunk)
        return [
            Completion(
                text="".join(chunk.text for chunk in chunks),
                tokens=[chunk.token for chunk in chunks],
                finish_reason=chunks[-1].finish_reason or "length",
                stats=chunks[-1].stats,
            )
            for _, chunks in sorted(answers.items())
        ]

    def stream(self, prompts: str | Sequence[Prompt], **options: Unpack[Options]) -> Iterator[Chunk]:
        """Yield tokens as they are made, those of different answers interleaved. Bad input raises at the call.

        Args:
            prompts: Each is a string, a list of `{"role": ..., "content": ...}` messages, or a list of token ids.
            max_new_tokens: 256 by default. An answer also ends where the model's context does.
            temperature: 0, the default, picks the likeliest token.
            top_k: Sample among this many tokens. 0: all.
            top_p: Sample among the likeliest tokens that together have this probability.
            seed: Makes sampling repeatable.
            stop: Strings that end an answer.
            stop_tokens: Token ids that end an answer. None: the model's own.
            chat: Whether a string is a user's message. None: if the model has a chat template.
            samples: How many answers each prompt gets.
        """
        batch, rules = self.batch(), self._reader.read_options(options)
        given = [prompts] if isinstance(prompts, str) else listed("prompts", prompts)
        return batch._stream([batch._encode(f"prompt {at}", prompt, rules) for at, prompt in enumerate(given)], rules)

    def batch(self) -> Batch:
        """For a loop of your own: add requests, step, and cancel."""
        self._reload_if_forked()
        return Batch(self._reader, self._engine, self._turns)

    def clear_cache(self) -> None:
        """Forget the prefixes that no running request uses."""
        self._reload_if_forked()
        self._turns.take(self._engine.clear_cache)

    def _start(self, target: Model) -> None:
        drafter: Drafter | None = None
        if self._draft == LOOKUP:
            drafter = PromptLookup()
        elif self._draft is not None:
            small = open_model(Path(self._draft), self._backend, self._threads)
            drafter = DraftModel(small, target.manifest.vocab_size)
        self._engine = Engine(target, self._cache_tokens, drafter, self._draft_tokens)
        self._turns = Turns()

    def _reload_if_forked(self) -> None:
        """Load the model again in a forked child, which has none of the threads and may have half of a step."""
        if not self._turns.is_inherited:
            return
        if self._backend != "cpu":
            raise KvplugError("CUDA does not survive a fork. Start the process with multiprocessing's 'spawn' method.")
        with _reloading.setdefault(os.getpid(), Lock()):
            if self._turns.is_inherited:
                target = open_model(self._folder, self._backend, self._threads)
                if target.manifest != self._manifest:
                    raise KvplugError(f"{self._folder} has changed since it was loaded. Make a new LLM after the fork.")
                self._start(target)


def _check_same_tokens(tokenizer: Tokenizer | None, draft: Path) -> None:
    """Other tokens would change no answer, but no draft would ever be accepted."""
    if tokenizer and (draft / TOKENIZER).exists() and not tokenizer.agrees_with(Tokenizer(draft, {})):
        raise KvplugError(f"The draft model {draft} has another tokenizer than the model. Pick one of the same family.")
