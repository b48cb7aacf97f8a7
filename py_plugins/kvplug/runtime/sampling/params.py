"""The options of a request, with their defaults and checks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TypedDict

from kvplug.errors import check_number

MAX_SAMPLES = 1024


class Options(TypedDict, total=False):
    """The fields of `SamplingParams`, for typing keyword arguments."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    stop: str | Sequence[str]
    stop_tokens: Collection[int] | None
    chat: bool | None
    samples: int


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The options that `LLM.stream` describes. `InputProcessor.read_options` checks and fills in the stops."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_tokens: Collection[int] | None = None
    chat: bool | None = None
    samples: int = 1

    def __post_init__(self) -> None:
        check_number("max_new_tokens", self.max_new_tokens, Integral, 1)
        check_number("samples", self.samples, Integral, 1, MAX_SAMPLES)
        check_number("temperature", self.temperature, Real, 0)
        check_number("top_k", self.top_k, Integral, 0)
        check_number("top_p", self.top_p, Real, 0, 1)
        if self.seed is not None:
            check_number("seed", self.seed, Integral, 0)
