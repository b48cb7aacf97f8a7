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
class Logprob:
    """A token's log-probability under the model, before any penalty, bias, grammar or temperature."""

    token: int
    logprob: float
    text: str  # of this token alone, special or not. Part of a character is U+FFFD.
    bytes: bytes
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at its position, in order


PromptLogprobs = list[Logprob | None]  # one for each of the prompt's tokens. The first has none.


@dataclass(frozen=True)
class Chunk:
    """One new token of request `index`. `text` is empty while a later token can still change it."""

    index: int
    token: int | None  # None in the one chunk of a sequence with max_new_tokens=0
    text: str
    finish_reason: FinishReason | None
    sample: int = 0
    stats: Stats | None = field(default=None, compare=False, repr=False)  # on a sequence's last chunk
    logprob: Logprob | None = field(default=None, compare=False, repr=False)
    prompt_logprobs: PromptLogprobs | None = field(default=None, compare=False, repr=False)  # on its first


@dataclass(frozen=True)
class Completion:
    """A finished sequence. A stop token is the last of `tokens`, but neither it nor a stop string is in `text`."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    stats: Stats | None = field(default=None, compare=False, repr=False)
    logprobs: list[Logprob] | None = field(default=None, compare=False, repr=False)
    prompt_logprobs: PromptLogprobs | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class EngineStats:
    """An engine's load now, and its totals since it began."""

    waiting: int  # sequences
    running: int
    used_tokens: int  # the room in the KV cache that running sequences hold
    cache_tokens: int

    steps: int
    prompt_tokens: int  # of the sequences that have started
    cached_tokens: int  # those of them that the prefix cache had
    new_tokens: int
    preemptions: int


def joined(chunks: list[Chunk]) -> Completion:
    """Return the completion that a sequence's chunks add up to."""
    return Completion(
        text="".join(chunk.text for chunk in chunks),
        tokens=[chunk.token for chunk in chunks if chunk.token is not None],
        finish_reason=chunks[-1].finish_reason or "length",
        stats=chunks[-1].stats,
        logprobs=[chunk.logprob for chunk in chunks if chunk.logprob] or None,
        prompt_logprobs=chunks[0].prompt_logprobs,
    )
