"""What the model benchmark needs of another runtime. All decode greedily, to the full length that is asked for."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from kvplug.dtypes import Array


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


Answer = Callable[[], list[list[int]]]
Stream = Callable[[], Iterator[int]]


class Peer(Protocol):
    """A model in another runtime. It offers each job in all the settings that might be fastest, its default first."""

    name: str
    weight_bytes: int

    def ways_to_answer(self, requests: Sequence[Request]) -> Iterator[tuple[str, Answer]]:
        """Yield, for each setting, a function that answers all the requests from an empty cache."""

    def ways_to_stream(self, request: Request) -> Iterator[tuple[str, Stream]]:
        """Yield, for each setting, a function that streams the answer. The prompt is already in the cache."""

    def logits(self, tokens: list[int]) -> Array | None:
        """Return the logits at every position in the default setting, or None if the model does not give them."""
