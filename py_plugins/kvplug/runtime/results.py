"""What callers get back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Stats:
    """How an answer came about. Times count from when its request was added."""

    prompt_tokens: int
    cached_tokens: int  # of the prompt, which the prefix cache had
    new_tokens: int
    drafted: int
    accepted: int
    first_token_seconds: float
    seconds: float
    tokens_per_second: float  # after the first; 0 if there were no more


@dataclass(frozen=True)
class Chunk:
    """One new token of the answer to `prompts[index]`. `text` may be empty, and then comes with a later token."""

    index: int
    token: int
    text: str
    finish_reason: FinishReason | None
    sample: int = 0
    stats: Stats | None = field(default=None, compare=False, repr=False)  # on an answer's last chunk


@dataclass(frozen=True)
class Completion:
    """An answer. A stop token is the last of `tokens`, but neither it nor a stop string is part of `text`."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    stats: Stats | None = field(default=None, compare=False, repr=False)
