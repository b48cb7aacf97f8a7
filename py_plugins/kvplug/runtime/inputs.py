"""Checking a caller's prompts and options, and turning them into sequences."""

from collections import Counter, abc
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, cast

from kvplug.backends.base import Limits
from kvplug.errors import CacheTooSmallError, InputError, KvplugError
from kvplug.model.folder import TOKENIZER, Manifest
from kvplug.runtime.results import PromptLogprobs
from kvplug.runtime.sampling.generation_config import read_generation_config
from kvplug.runtime.sampling.grammar import GrammarCompiler, GrammarMask
from kvplug.runtime.sampling.params import Options, SamplingParams
from kvplug.runtime.sampling.processors import processors_for
from kvplug.runtime.sampling.sampler import Sampler
from kvplug.runtime.sequence import Request, Sequence
from kvplug.runtime.text.messages import Message, is_message
from kvplug.runtime.text.stream import TextStream
from kvplug.runtime.text.tokenizer import Tokenizer

Prompt = str | abc.Sequence[Message] | abc.Sequence[int]

# A request within both, over all its sequences, is short: it may pass the queue.
SHORT_PROMPT_TOKENS = 256
SHORT_NEW_TOKENS = 64


class InputProcessor:
    """Refuses whatever an engine with these limits could never run. Any thread may use it."""

    def __init__(self, folder: Path, manifest: Manifest, limits: Limits, tokenizer: Tokenizer | None = None) -> None:
        self.folder = folder
        self.manifest = manifest
        self.limits = limits
        self.tokenizer = tokenizer
        config = read_generation_config(folder)
        self.sampling_defaults = cast(Options, config.sampling)  # the model's own, for a caller that wants them
        self._penalties = config.penalties
        ends = dict.fromkeys([*manifest.stop_tokens, *config.stop_tokens])
        self._stop_tokens = [token for token in ends if 0 <= token < manifest.vocab_size]
        self.grammars = GrammarCompiler(tokenizer, manifest.vocab_size, self._stop_tokens) if tokenizer else None

    def read_options(self, options: Options, params: SamplingParams | None = None) -> SamplingParams:
        """Return `params` with the options, the model's penalties, `stop` as a list, and every stop token."""
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{min(unknown)} is not an option. They are: {', '.join(Options.__annotations__)}.")
        if not isinstance(params, SamplingParams | None):
            raise InputError("params", f"is of type {type(params).__name__}, but must be a SamplingParams.")
        params = replace(params, **options) if params else SamplingParams(**options)
        stops = [params.stop] if isinstance(params.stop, str) else as_list("stop", params.stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise InputError("stop", f"is {params.stop!r}, but must hold strings that are not empty.")
        # A control token has no text in the output, so a stop string that spells one stands for the token.
        controls = self._require_tokenizer().control_tokens(stops) if stops else []
        ends = self._token_ids("stop_tokens", () if params.stop_tokens is None else params.stop_tokens)
        # A grammar ends an answer with one of the model's own.
        if params.constraint or (params.stop_tokens is None and not params.ignore_eos):
            ends += self._stop_tokens
        biases = params.logit_bias or {}
        return replace(
            params,
            stop=stops,
            stop_tokens={token for token in (*ends, *controls) if token < self.manifest.vocab_size},
            logit_bias=dict(zip(self._token_ids("logit_bias", biases.keys()), biases.values(), strict=True)),
            **{name: value for name, value in self._penalties.items() if getattr(params, name) is None},
        )

    def encode(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        """Return the prompt's token ids, once it is known to fit the context and the cache."""
        tokens = self._tokenize(prompt, params)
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
        # Past LongRoPE's threshold a prompt's first chunk must be longer than that, with too many rows of logits.
        if params.prompt_logprobs is not None and 0 < (threshold := self.limits.long_rope_after) < len(tokens):
            raise InputError("prompt_logprobs", f"takes prompts of up to {threshold} tokens on a model with LongRoPE.")
        tokens = self._token_ids("prompt", tokens)
        needed = self._max_cached(tokens, params)
        capacity = self.limits.max_blocks * self.limits.block_size
        if needed > capacity:
            raise CacheTooSmallError(
                "prompt", f"needs a cache of {needed} tokens, but there can be at most {capacity}.", self.limits.remedy
            )
        return tokens

    def make_sequences(
        self, prompts: list[list[int]], params: SamplingParams, vary_repeats: bool = True
    ) -> list[Sequence]:
        """Return a sequence for each sample of each encoded prompt. To the scheduler they are one request.

        With `vary_repeats`, a seeded prompt that is given twice draws other random numbers the second time.
        """
        name = params.constraint
        if name and not self.grammars:
            raise InputError(name, f"needs a tokenizer, but {self.folder} has no {TOKENIZER}.")
        matcher = self.grammars.compile(name, getattr(params, name)) if name and self.grammars else None
        request = Request(self._is_short(prompts, params))
        repeats = Counter[tuple[int, ...]]()
        sequences = []
        for index, prompt in enumerate(prompts):
            first_repeat = repeats[tuple(prompt)] if vary_repeats else 0
            repeats[tuple(prompt)] += params.samples
            prompt_logprobs: PromptLogprobs | None = None if params.prompt_logprobs is None else [None]
            for sample in range(params.samples):
                processors = processors_for(params, prompt)
                if name and matcher:
                    processors.append(GrammarMask(name, matcher))
                sequence = Sequence(
                    tokens=list(prompt),
                    num_prompt_tokens=len(prompt),
                    max_cached=self._max_cached(prompt, params),
                    sampler=Sampler(params, prompt, first_repeat + sample, processors),
                    text_stream=self._text_stream(prompt, params),
                    request_index=index,
                    sample_index=sample,
                    tokenizer=self.tokenizer,
                    request=request,
                    prompt_logprobs=prompt_logprobs,
                )
                sequences.append(sequence)
        return sequences

    def _text_stream(self, prompt: list[int], params: SamplingParams) -> TextStream | None:
        if self.tokenizer is None:
            return None
        return TextStream(self.tokenizer, prompt, params.stop, params.skip_special_tokens, params.min_tokens)

    def _is_short(self, prompts: list[list[int]], params: SamplingParams) -> bool:
        new_tokens = len(prompts) * params.samples * max(params.max_new_tokens, 1)
        return sum(map(len, prompts)) <= SHORT_PROMPT_TOKENS and new_tokens <= SHORT_NEW_TOKENS

    def _max_cached(self, prompt: list[int], params: SamplingParams) -> int:
        # The last new token is never fed back, so it needs no slot.
        return min(len(prompt) + max(int(params.max_new_tokens) - 1, 0), self.limits.max_context)

    def _tokenize(self, prompt: Prompt, params: SamplingParams) -> list[Any]:
        if isinstance(prompt, str):
            tokenizer = self._require_tokenizer()
            as_chat = tokenizer.template is not None if params.chat is None else params.chat
            if not as_chat:
                _refuse_template_variables(params)
                return tokenizer.encode(prompt)
            prompt = [{"role": "user", "content": prompt}]
        items = as_list("prompt", prompt, "A conversation or a list of token ids is one prompt: put it in a list.")
        if not (items and isinstance(items[0], abc.Mapping)):
            _refuse_template_variables(params)
            return items
        if not all(map(is_message, items)):
            raise InputError(
                "prompt",
                "has a bad message. Each needs a string 'role' and a string 'content', or as its content a list of "
                "parts like {'type': 'text', 'text': 'Hello'}.",
            )
        return self._require_tokenizer().encode_chat(items, params.template_variables)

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


def _refuse_template_variables(params: SamplingParams) -> None:
    for name in ("tools", "chat_template_kwargs"):
        if getattr(params, name):
            raise InputError(name, "is for a chat template, but the prompt does not go through one.")


def as_list(name: str, items: Any, remedy: str = "") -> list[Any]:
    if isinstance(items, abc.Mapping | bytes) or not isinstance(items, abc.Iterable):
        raise InputError(name, f"is of type {type(items).__name__}, but must be a list.", remedy)
    return list(items)
