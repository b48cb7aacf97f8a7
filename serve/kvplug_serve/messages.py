"""The messages and tools of a chat request."""

import json
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from kvplug_serve.fields import CHOICE_TAG, Fields, Flag, JsonObject, must_be, wrong
from kvplug_serve.protocol import ApiError, Json

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$"), must_be("1 to 128 letters, digits, _, - or .")]


class Function(Fields):
    name: FunctionName
    description: str = ""
    parameters: JsonObject = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: Flag = False


class Tool(Fields):
    ignored: ClassVar = {"cache_control"}

    type: Literal["function"]
    function: Function


class ChosenFunction(Fields):
    name: str


class NamedChoice(Fields):
    type: Literal["function"]
    function: ChosenFunction


def _parsed(arguments: object) -> object:
    """Parse a call's arguments, since templates take them as an object."""
    try:
        return json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise wrong("an object in JSON") from None


class CalledFunction(Fields):
    ignored: ClassVar = {"parsed_arguments"}  # OpenAI's client adds it

    name: str
    arguments: Annotated[JsonObject, BeforeValidator(_parsed)]


class ToolCall(Fields):
    ignored: ClassVar = {"index"}

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(Fields):
    ignored: ClassVar = {"cache_control"}

    type: Literal["text"]
    text: str


TEXT = f"{CHOICE_TAG}text"
PARTS = f"{CHOICE_TAG}parts"
Content = Annotated[
    Annotated[str, Tag(TEXT)] | Annotated[list[TextPart], Field(fail_fast=True), Tag(PARTS)],
    Discriminator(lambda content: PARTS if isinstance(content, list) else TEXT),
]


class Message(Fields):
    ignored: ClassVar = {"parsed"}  # OpenAI's client adds it
    neutral: ClassVar = {"annotations": [[]], "tool_calls": [[]]}
    synonyms: ClassVar = {"reasoning": "reasoning_content"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None


def conversation(messages: list[Message]) -> list[Json]:
    """Return the messages as chat templates take them, once each result is known to answer a call."""
    called: dict[str | None, str] = {}
    turns = []
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        turn = {"content": ""} | message.model_dump(exclude_none=True)
        if message.role == "developer":
            turn["role"] = "system"
        if message.content is None and not (message.tool_calls or message.reasoning_content):
            raise ApiError(400, f"{name}.content is missing.", f"{name}.content")
        if message.role != "assistant" and (message.tool_calls or message.reasoning_content):
            raise ApiError(400, f"{name} has tool calls or reasoning, which only the assistant may have.", name)
        called |= {call.id: call.function.name for call in message.tool_calls or ()}
        if message.role == "tool":
            if message.tool_call_id not in called:
                param = f"{name}.tool_call_id"
                raise ApiError(400, f"{param} must be the id of a tool call in an earlier message.", param)
            turn.setdefault("name", called[message.tool_call_id])
        turns.append(turn)
    return turns
