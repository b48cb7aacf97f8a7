"""The messages that pass between the HTTP routes and a replica."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from kvplug.runtime.results import EngineStats, Logprob, Stats
from kvplug.runtime.sampling.params import Options

Json = dict[str, Any]
Prompt = str | list[int] | list[Json]

LARGE_BODY_BYTES = 1 << 16  # no smaller request waits for a larger one to be read or tokenized


@dataclass
class ApiError(Exception):
    """An error for the client, with its HTTP status and the fields of OpenAI's error object."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None


class ToolUse(NamedTuple):
    """The tools of a request, in OpenAI's shape, and how the model may call them."""

    tools: list[Json]
    required: bool = False
    parallel: bool = True
    chosen: str | None = None  # the only one that may be called
    strict: frozenset[str] = frozenset()  # those whose arguments must follow their schemas exactly

    @property
    def is_enforced(self) -> bool:
        """Whether calls follow a grammar."""
        return self.required or bool(self.strict)

    @property
    def functions(self) -> dict[str, Json]:
        """The functions that may be called, by name."""
        functions = (tool["function"] for tool in self.tools)
        return {function["name"]: function for function in functions if self.chosen in (None, function["name"])}


class CompletionRequest(NamedTuple):
    """A checked request to either completions route. Its options are those of `LLM.stream`."""

    prompts: list[Prompt]
    options: Options
    chat: bool = False
    stream: bool = False
    include_usage: bool = False
    echo: bool = False
    tool_use: ToolUse | None = None
    constraint_field: str | None = None  # the body's field that gave json_schema, regex or grammar
    body_bytes: int = 0

    @property
    def samples(self) -> int:
        return self.options.get("samples", 1)

    @property
    def has_grammar(self) -> bool:
        return bool(self.constraint_field or (self.tool_use and self.tool_use.is_enforced))


@dataclass(slots=True)
class CallDelta:
    """A piece of a choice's tool call number `index`. The first piece has the name."""

    index: int
    name: str | None = None
    arguments: str = ""


@dataclass(slots=True)
class Delta:
    """What is new in one choice of a request."""

    choice: int
    text: str = ""
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # NaN for a prompt's first token
    finish_reason: str | None = None
    stats: Stats | None = None  # with the finish reason

    def add_call(self, call: CallDelta) -> None:
        if self.calls and self.calls[-1].index == call.index:
            self.calls[-1].arguments += call.arguments
        else:
            self.calls.append(call)

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        for call in later.calls:
            self.add_call(call)
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason
        self.stats = later.stats


DeltaStream = AsyncGenerator[list[Delta], None]


class Backend(Protocol):
    """What the routes send their requests to."""

    def generate(self, request: CompletionRequest) -> DeltaStream:
        """Yield an empty list once the request runs, then deltas, or raise `ApiError`. Closing cancels it."""

    async def replicas(self) -> int:
        """Return how many replicas are running."""

    async def stats(self) -> dict[str, EngineStats]:
        """Return the statistics of each replica that answers, by its name."""
