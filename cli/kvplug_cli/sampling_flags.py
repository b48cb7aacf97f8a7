"""The flags that `generate` and `chat` both turn into `SamplingParams`."""

import inspect
import json
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from kvplug.errors import KvplugError
from kvplug.runtime.sampling.params import Options

FROM_MODEL = "Default: the model's generation_config.json."
JSON_OR_FILE = "JSON|FILE"


def _flag(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Sampling", **settings)


def _options(
    temperature: Annotated[float, _flag("0 picks the likeliest token.", min=0)] = 0.0,
    top_k: Annotated[int, _flag("Sample among this many tokens. 0: all.", min=0)] = 0,
    top_p: Annotated[float, _flag("Sample among tokens of this total probability.", min=0, max=1)] = 1.0,
    min_p: Annotated[float, _flag("Sample among tokens this likely, relative to the likeliest.", min=0, max=1)] = 0.0,
    seed: Annotated[int | None, _flag("Makes sampling repeatable.", min=0)] = None,
    repetition_penalty: Annotated[float | None, _flag(f"1 turns it off. {FROM_MODEL}")] = None,
    presence_penalty: Annotated[float | None, _flag(f"For tokens in the answer. {FROM_MODEL}")] = None,
    frequency_penalty: Annotated[float | None, _flag(f"For each time a token is in the answer. {FROM_MODEL}")] = None,
    logit_bias: Annotated[list[str] | None, _flag("Add to a token's logit. Repeatable.", metavar="ID=BIAS")] = None,
    stop: Annotated[list[str] | None, _flag("A string that ends an answer. Repeatable.")] = None,
    ignore_eos: Annotated[bool, _flag("Go on past the model's stop tokens.")] = False,
    min_tokens: Annotated[int, _flag("An answer does not stop before it has this many.", min=0)] = 0,
    json_schema: Annotated[str | None, _flag("Answer in JSON that follows this schema.", metavar=JSON_OR_FILE)] = None,
    regex: Annotated[str | None, _flag("Answer with a match of this regular expression.")] = None,
    grammar: Annotated[Path | None, _flag("Follow this Lark or GBNF grammar.", metavar="FILE")] = None,
    logprobs: Annotated[int | None, _flag("With --json: logprobs, with this many alternatives.")] = None,
    prompt_logprobs: Annotated[int | None, _flag("The same for the prompt's tokens.")] = None,
    skip_special_tokens: Annotated[bool, _flag("Leave special tokens out of the text.")] = True,
    tools: Annotated[str | None, _flag("A list of tools for the chat template.", metavar=JSON_OR_FILE)] = None,
    chat_template_kwargs: Annotated[str | None, _flag("Variables for the template.", metavar=JSON_OR_FILE)] = None,
) -> Options:
    return {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "logit_bias": dict(map(_bias, logit_bias or ())),
        "stop": stop or (),
        "ignore_eos": ignore_eos,
        "min_tokens": min_tokens,
        "json_schema": _json("--json-schema", json_schema),
        "regex": regex,
        "grammar": _read("--grammar", grammar) if grammar else None,
        "logprobs": logprobs,
        "prompt_logprobs": prompt_logprobs,
        "skip_special_tokens": skip_special_tokens,
        "tools": _json("--tools", tools),
        "chat_template_kwargs": _json("--chat-template-kwargs", chat_template_kwargs),
    }


def with_sampling_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags above, in place of its first parameter, which gets them as `Options`."""
    flags = inspect.signature(_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def run(**given: Any) -> None:
        options = _options(**{name: given.pop(name) for name in flags})
        if not given["as_json"] and (options["logprobs"], options["prompt_logprobs"]) != (None, None):
            raise typer.BadParameter("Logprobs are printed only with --json.")
        command(options, **given)

    run.__signature__ = inspect.Signature([*own, *flags.values()])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags.values())}
    return run


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise typer.BadParameter(f"--logit-bias is {text!r}, but must be a token id and a bias, as in 42=-5.") from None


def _json(flag: str, given: str | None) -> Any:
    """Parse a flag's value, which is JSON if it starts with a bracket, and otherwise the path of a JSON file."""
    if given is None:
        return None
    try:
        return json.loads(given if given.lstrip().startswith(("{", "[")) else _read(flag, Path(given)))
    except (ValueError, RecursionError) as error:
        raise KvplugError(f"{flag} is not JSON: {error}.") from None


def _read(flag: str, path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise KvplugError(f"The file of {flag} cannot be read: {error}") from None
