"""Giving a chat template the tools, calls and results of a request in a form that it renders."""

from collections.abc import Iterator
from itertools import groupby

from kvplug.runtime.text.messages import as_string
from kvplug_serve.chat.formats import HARMONY_REASONING, TAGGED_JSON, to_json
from kvplug_serve.chat.style import Style
from kvplug_serve.protocol import Json

TOOLS = "You can call these functions:\n<tools>\n{}\n</tools>"
HOW_TO_CALL = (
    "To call one, write its name and arguments as JSON in tags, like this:\n"
    + TAGGED_JSON.write([("function_name", {"argument": "value"})])
    + "\nIts result comes back in <tool_response> tags."
)
RESULT = "<tool_response>\n{}\n</tool_response>"


def for_template(style: Style, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json] | None]:
    """Return the messages, and the template's `tools`. What the template would leave out is put in the messages."""
    messages = list(_in_text(messages)) if style.uses_fallback else [_native(style, message) for message in messages]
    if not tools or (style.shows_tools and not style.uses_fallback):
        return messages, tools or None
    text = TOOLS.format("\n".join(to_json(tool["function"]) for tool in tools))
    if style.uses_fallback:
        text += f"\n{HOW_TO_CALL}"
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{_text(first)}\n\n{text}"}, *rest], None
    if style.takes_system:
        return [{"role": "system", "content": text}, *messages], None
    return [first | {"content": f"{text}\n\n{_text(first)}"}, *rest], None


def _native(style: Style, message: Json) -> Json:
    calls = message.get("tool_calls")
    if calls and style.calls.takes_json_text:
        message = message | {"tool_calls": [_with_json_text(call) for call in calls]}
    # A Harmony template takes the text beside a call for the reasoning, and refuses to have both.
    if style.reasoning == HARMONY_REASONING and "reasoning_content" in message and not (calls and message["content"]):
        message = message | {"thinking": message["reasoning_content"]}
    return message


def _with_json_text(call: Json) -> Json:
    return call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}


def _in_text(messages: list[Json]) -> Iterator[Json]:
    """Write calls in the assistant's text, and results in a turn of the user's."""
    for is_users, turn in groupby(messages, key=lambda message: message["role"] in ("tool", "user")):
        group = list(turn)
        if is_users and any(message["role"] == "tool" for message in group):
            texts = (RESULT.format(_text(one)) if one["role"] == "tool" else _text(one) for one in group)
            yield {"role": "user", "content": "\n".join(texts)}
        else:
            yield from map(_calls_in_text, group)


def _calls_in_text(message: Json) -> Json:
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = TAGGED_JSON.write((function["name"], function["arguments"]) for function in functions)
    return {"role": message["role"], "content": f"{_text(message)}\n{calls}".lstrip()}


def _text(message: Json) -> str:
    return str(as_string(message)["content"])
