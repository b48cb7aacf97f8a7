"""The options of a request, with their defaults and checks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict

from kvplug.errors import InputError, check_number

MAX_SAMPLES = 1024
MAX_LOGPROBS = 20
MAX_BIAS = 100
CONSTRAINTS = ("json_schema", "regex", "grammar")
RESERVED_VARIABLES = ("messages", "add_generation_prompt", "tools")

# Each number's kind and range.
NUMBERS: Mapping[str, tuple[Any, ...]] = {
    "max_new_tokens": (Integral, 0),
    "min_tokens": (Integral, 0),
    "samples": (Integral, 1, MAX_SAMPLES),
    "temperature": (Real, 0),
    "top_k": (Integral, 0),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "seed": (Integral, 0),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
}
TYPES: Mapping[str, tuple[Any, str]] = {
    "chat": (bool, "True or False"),
    "ignore_eos": (bool, "True or False"),
    "skip_special_tokens": (bool, "True or False"),
    "logit_bias": (Mapping, "a mapping from token ids to numbers"),
    "json_schema": (Mapping | str, "a mapping or JSON text"),
    "regex": (str, "a string"),
    "grammar": (str, "a string"),
    "tools": (list | tuple, "a list"),
    "chat_template_kwargs": (Mapping, "a mapping"),
}


class Options(TypedDict, total=False):
    """The fields of `SamplingParams`, for typing keyword arguments."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    samples: int
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str]
    stop_tokens: Collection[int] | None
    ignore_eos: bool
    min_tokens: int
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    grammar: str | None
    logprobs: int | None
    prompt_logprobs: int | None
    skip_special_tokens: bool
    chat: bool | None
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The options of a request. A bad one raises `InputError`, which names it.

    Attributes:
        max_new_tokens: A completion also ends where the model's context does. It may be 0 with `prompt_logprobs`.
        temperature: 0 is greedy decoding.
        top_k: Sample among this many tokens. 0: all.
        top_p: Sample among the likeliest tokens that together have this probability.
        min_p: Sample among the tokens that have at least this share of the likeliest one's probability.
        seed: Makes sampling repeatable.
        samples: How many completions each prompt gets.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt
            and the completion. For each penalty, None is the value in the model's generation_config.json, if any.
        presence_penalty: Is subtracted from the logit of each token in the completion.
        frequency_penalty: Is subtracted once for each time that the token is in the completion.
        logit_bias: Numbers to add to logits, by token id.
        stop: Strings that end a completion.
        stop_tokens: Token ids that end a completion. None: the model's own.
        ignore_eos: Go on past the model's own stop tokens.
        min_tokens: Until there are this many new tokens, no stop token is sampled and no stop string counts.
        json_schema: The completion is JSON that follows this schema.
        regex: The completion matches this regular expression.
        grammar: The completion follows this grammar, in llguidance's Lark or in GBNF.
        logprobs: Give each new token's log-probability, and those of this many likeliest tokens.
        prompt_logprobs: The same for the prompt's tokens.
        skip_special_tokens: Leave special tokens out of the text.
        chat: Whether a string is a user's message. None: if the model has a chat template.
        tools: The chat template's `tools`.
        chat_template_kwargs: Other variables for the chat template, such as `enable_thinking`.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    samples: int = 1
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] = ()
    stop_tokens: Collection[int] | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    chat: bool | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self._check_fields()
        self._check_contents()
        self._check_combinations()

    @property
    def constraint(self) -> str | None:
        """The name of the field that constrains the output, if one does."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def template_variables(self) -> dict[str, Any]:
        return {**(self.chat_template_kwargs or {}), **({"tools": list(self.tools)} if self.tools else {})}

    def _check_fields(self) -> None:
        for name, value in vars(self).items():
            if value is None and getattr(SamplingParams, name) is None:
                continue
            if name in NUMBERS:
                check_number(name, value, *NUMBERS[name])
            elif name in TYPES and not isinstance(value, TYPES[name][0]):
                raise InputError(name, f"is of type {type(value).__name__}, but must be {TYPES[name][1]}.")

    def _check_contents(self) -> None:
        for bias in (self.logit_bias or {}).values():
            if not (isinstance(bias, Real) and abs(bias) <= MAX_BIAS):
                raise InputError("logit_bias", f"holds {bias!r}, but a bias must be from {-MAX_BIAS} to {MAX_BIAS}.")
        if not all(isinstance(tool, Mapping) for tool in self.tools or ()):
            raise InputError("tools", "must hold a mapping for each tool.")
        for name in self.chat_template_kwargs or ():
            if not isinstance(name, str) or name in RESERVED_VARIABLES:
                raise InputError("chat_template_kwargs", f"cannot set {name!r}.")

    def _check_combinations(self) -> None:
        if not self.max_new_tokens and self.prompt_logprobs is None:
            raise InputError("max_new_tokens", "is 0, but must be at least 1 without prompt_logprobs.")
        if self.min_tokens > self.max_new_tokens:
            raise InputError("min_tokens", f"is {self.min_tokens}, but at most {self.max_new_tokens} tokens are made.")
        if constraint := self.constraint:
            clashes = [name for name in CONSTRAINTS if name != constraint and getattr(self, name) is not None]
            clashes += [name for name in ("min_tokens", "ignore_eos") if getattr(self, name)]
            if clashes:
                raise InputError(clashes[0], f"cannot be combined with {constraint}.")
