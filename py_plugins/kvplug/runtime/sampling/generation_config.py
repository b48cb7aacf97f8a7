"""What a model's generation_config.json says about sampling."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvplug.errors import InputError, KvplugError, check_number
from kvplug.model.folder import GENERATION_CONFIG
from kvplug.runtime.sampling.params import NUMBERS

PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
SAMPLING = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class GenerationConfig:
    """The values that the file has, by the names of `SamplingParams`."""

    penalties: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    stop_tokens: tuple[int, ...] = ()


def parse_generation_config(fields: Mapping[str, Any]) -> GenerationConfig:
    """Read the file's fields, or raise `InputError` for the first that cannot be used."""
    given = {name: value for name, value in fields.items() if value is not None}
    if given.get("top_k") == -1:  # vLLM's word for all tokens
        given["top_k"] = 0
    do_sample = given.get("do_sample", True)
    if not isinstance(do_sample, bool):
        raise InputError("do_sample", f"is {do_sample!r}, but must be true or false.")
    if not do_sample:
        given["temperature"] = 0.0
    for name in (*PENALTIES, *SAMPLING):
        if name in given:
            check_number(name, given[name], *NUMBERS[name])
    ends = given.get("eos_token_id", [])
    stop_tokens = ends if isinstance(ends, list) else [ends]
    if any(type(token) is not int for token in stop_tokens):
        raise InputError("eos_token_id", f"is {ends!r}, but must be an integer or a list of them.")
    return GenerationConfig(
        penalties={name: given[name] for name in PENALTIES if name in given},
        sampling={name: given[name] for name in SAMPLING if name in given},
        stop_tokens=tuple(stop_tokens),
    )


def read_generation_config(folder: Path) -> GenerationConfig:
    path = folder / GENERATION_CONFIG
    if not path.exists():
        return GenerationConfig()
    try:
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict):
            raise ValueError("it is not a JSON object")
        return parse_generation_config(fields)
    except (OSError, ValueError, RecursionError, InputError) as error:
        raise KvplugError(f"{path} cannot be used: {str(error).rstrip('.')}. Correct the file, or delete it.") from None
