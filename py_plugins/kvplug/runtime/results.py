"""The results that callers get back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Stats:
    """A completion's token counts and times. Times count from when its request was added."""

    prompt_tokens: int
    cached_tokens: int  # the prompt's tokens that the prefix cache had
    new_tokens: int
    drafted: int
    accepted: int
    first_token_seconds: float
    seconds: float
    tokens_per_second: float  # after the first token; 0 if there were no more


@dataclass(frozen=True)
class Chunk:
    """One new token of request `index`. `text` is empty while a later token can still change it."""

    index: int
    token: int
    text: str
    finish_reason: FinishReason | None
    sample: int = 0
    stats: Stats | None = field(default=None, compare=False, repr=False)  # on a sequence's last chunk


@dataclass(frozen=True)
class Completion:
    """A finished sequence. A stop token is the last of `tokens`, but neither it nor a stop string is in `text`."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    stats: Stats | None = field(default=None, compare=False, repr=False)
