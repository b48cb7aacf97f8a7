"""The messages that pass between the HTTP routes and a replica."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvplug.runtime.results import Chunk
from kvplug.runtime.sampling.params import Options

Prompt = str | list[int] | list[dict[str, str]]
ChunkStream = AsyncGenerator[list[Chunk], None]


@dataclass
class ApiError(Exception):
    """An error for the client, with its HTTP status and the fields of OpenAI's error object."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None


class CompletionRequest(NamedTuple):
    """A checked request to either completions route. Its options are those of `LLM.stream`."""

    prompts: list[Prompt]
    options: Options
    chat: bool = False
    stream: bool = False
    include_usage: bool = False


class Backend(Protocol):
    """What the routes send their requests to."""

    def generate(self, request: CompletionRequest) -> ChunkStream:
        """Yield an empty list once the request is accepted, then chunks, or raise `ApiError`. Closing cancels it."""

    async def replicas(self) -> int:
        """Return how many replicas are running."""
