"""What passes between the routes and a replica."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

Prompt = str | list[int] | list[dict[str, str]]


@dataclass
class ApiError(Exception):
    """A request's end, as its client is told it."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, self.message, self.param, self.code)


class Job(NamedTuple):
    """`samples` answers to each prompt. The options are those of `LLM.stream`."""

    prompts: list[Prompt]
    samples: int
    options: dict[str, Any]


class Piece(NamedTuple):
    """More of one answer. The counts come with its last piece, and a prompt's with its first answer alone."""

    choice: int
    text: str
    finish_reason: str | None = None
    new_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


Pieces = AsyncGenerator[list[Piece], None]


class Backend(Protocol):
    def answer(self, job: Job) -> Pieces:
        """The first list is empty, and says that the job was accepted. Closing cancels it. Raises ApiError."""

    async def replicas(self) -> int:
        """How many are running."""
