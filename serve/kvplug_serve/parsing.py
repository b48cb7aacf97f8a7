"""Reading the body of an OpenAI request."""

import json
import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from kvplug.runtime.sampling.params import Options
from kvplug_serve.protocol import ApiError, CompletionRequest, Prompt

MAX_CHOICES = 128
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# These fields do not affect the completion.
IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
}
# These fields are not supported, but clients send them with these values, which have no effect.
NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0, 0.0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "presence_penalty": [0, 0.0],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
}
NEUTRAL_IN_MESSAGE: dict[str, list[object]] = {"annotations": [[]], "tool_calls": [[]]}


class _Fields:
    """A JSON object whose fields are taken one by one, so that what is left can be refused. Null counts as absent."""

    def __init__(self, name: str | None, value: object) -> None:
        if not isinstance(value, dict):
            raise _wrong(name, value, "an object")
        self._prefix = f"{name}." if name else ""  # the body itself has no name
        self._left = {key: item for key, item in value.items() if item is not None}

    def take(self, name: str, default: object = None) -> Any:
        return self._left.pop(name, default)

    def flag(self, name: str) -> bool:
        if not isinstance(value := self.take(name, False), bool):
            raise _wrong(self._prefix + name, value, "true or false")
        return value

    def number(self, name: str, default: float | None, low: int, high: float = math.inf, integer: bool = True) -> Any:
        if (value := self.take(name)) is None:
            return default
        if not (type(value) in ((int,) if integer else (int, float)) and low <= value <= high):
            bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise _wrong(self._prefix + name, value, f"{'an integer' if integer else 'a number'} {bounds}")
        return value

    def refuse_remaining(self, neutral: Mapping[str, list[object]], ignored: Collection[str] = ()) -> None:
        """Refuse any field that was not taken, unless it is ignored or has a neutral value."""
        for name, value in self._left.items():
            # Types are compared too, since 0 == False but `logprobs: 0` asks for something.
            if name not in ignored and not any(
                type(value) is type(other) and value == other for other in neutral.get(name, [])
            ):
                param = self._prefix + name[:100]
                raise ApiError(400, f"{param} is not supported. Leave it out.", param, "unsupported_parameter")


def parse(body: bytes, chat: bool, model: str) -> CompletionRequest:
    """Read the body of a completions or chat request for `model`, or raise `ApiError`."""
    try:
        fields = _Fields(None, json.loads(body))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not JSON: {error}") from None
    check_model(fields.take("model", model), model)
    prompts: list[Prompt] = [_messages(fields.take("messages"))] if chat else _prompts(fields.take("prompt"))
    samples = fields.number("n", 1, 1, MAX_CHOICES)
    if len(prompts) * samples > MAX_CHOICES:
        raise ApiError(
            400,
            f"{len(prompts)} prompts with n = {samples} are more than the {MAX_CHOICES} answers of one request.",
            "prompt",
        )
    options = _options(fields, chat, samples)
    stream = fields.flag("stream")
    stream_options = _Fields("stream_options", fields.take("stream_options", {}))
    include_usage = stream_options.flag("include_usage")
    stream_options.refuse_remaining({"include_obfuscation": [False]})
    fields.refuse_remaining(NEUTRAL, IGNORED)
    return CompletionRequest(prompts, options, chat, stream, include_usage)


def check_model(asked: object, model: str) -> None:
    if asked != model:
        raise ApiError(404, f"model is {_shown(asked)}, but this server has {model!r}.", "model", "model_not_found")


def _options(fields: _Fields, chat: bool, samples: int) -> Options:
    limits = {fields.number(name, None, 1) for name in ("max_tokens", "max_completion_tokens")} - {None}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Give only one.", "max_tokens")
    seed = fields.number("seed", None, -(2**63), 2**63 - 1)
    options: Options = {
        "temperature": fields.number("temperature", 1.0, 0, 2, integer=False),
        "top_p": fields.number("top_p", 1.0, 0, 1, integer=False),
        "top_k": fields.number("top_k", 0, 0),
        "seed": None if seed is None else seed % 2**64,
        "stop": _stops(fields.take("stop", [])),
        "chat": False,
        "samples": samples,
    }
    # For chat, the default is the replica's, since it depends on the size of its cache.
    if limits or not chat:
        options["max_new_tokens"] = limits.pop() if limits else 16
    return options


def _stops(value: object) -> list[str]:
    stops = [value] if isinstance(value, str) else value
    if not (
        isinstance(stops, list)
        and len(stops) <= MAX_STOPS
        and all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops)
    ):
        raise _wrong("stop", value, f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters")
    return [_text("stop", stop) for stop in stops]


def _prompts(value: object) -> list[Prompt]:
    prompts: Any = [value] if isinstance(value, str) or _is_tokens(value) else value
    if not (isinstance(prompts, list) and all(isinstance(item, str) or _is_tokens(item) for item in prompts)):
        raise _wrong("prompt", value, "a string, a list of token ids, or a list of those")
    if not all(prompts):
        raise ApiError(400, "prompt is empty.", "prompt")
    return [_text("prompt", prompt) if isinstance(prompt, str) else prompt for prompt in prompts]


def _is_tokens(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _messages(value: object) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and value):
        raise _wrong("messages", value, "a list of at least one message")
    return [_message(f"messages[{index}]", item) for index, item in enumerate(value)]


def _message(name: str, value: object) -> dict[str, Any]:
    fields = _Fields(name, value)
    role = fields.take("role")
    content = fields.take("content")
    if not (isinstance(role, str) and role in ROLES):
        raise _wrong(f"{name}.role", role, f"one of {', '.join(ROLES)}")
    fields.refuse_remaining(NEUTRAL_IN_MESSAGE)
    if isinstance(content, list):
        parts = [_part(f"{name}.content[{index}]", part) for index, part in enumerate(content)]
        return {"role": ROLES[role], "content": parts}
    return {"role": ROLES[role], "content": _text(f"{name}.content", content)}


def _part(name: str, value: object) -> dict[str, str]:
    fields = _Fields(name, value)
    if (kind := fields.take("type")) != "text":
        raise _wrong(f"{name}.type", kind, "'text'")
    text = _text(f"{name}.text", fields.take("text"))
    fields.refuse_remaining({})
    return {"type": "text", "text": text}


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _wrong(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ApiError(400, f"{name} has half of a surrogate pair at character {error.start}.", name) from None
    return value


def _wrong(name: str | None, value: object, needed: str) -> ApiError:
    return ApiError(400, f"{name or 'The body'} is {_shown(value)}, but must be {needed}.", name)


def _shown(value: object) -> str:
    return "missing" if value is None else reprlib.repr(value)
