"""Finding how a model writes tool calls and reasoning, by rendering probes with its chat template."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from kvplug.errors import KvplugError
from kvplug.runtime.text.chat import ChatTemplate
from kvplug.runtime.text.conversation import render_conversation
from kvplug_serve.chat import formats
from kvplug_serve.chat.formats import CallFormat, Reasoning
from kvplug_serve.chat.markers import Markers
from kvplug_serve.chat.reader import Layout, OutputReader
from kvplug_serve.protocol import Delta, Json

NAME = "kvplug_probe"
DESCRIPTION = "kvplug's probe"
VALUE = "kvplugvalue"
CALL_ID = "kvplug000"
ARGUMENTS = {"text": VALUE, "count": 7}
PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string", "description": "A"}, "count": {"type": "integer", "description": "B"}},
    "required": ["text"],
}
FUNCTION = {"name": NAME, "description": DESCRIPTION, "parameters": PARAMETERS}
QUESTION = {"role": "user", "content": "kvplugquestion"}
SAMPLE_CHARACTERS = 200


class CallStyle(NamedTuple):
    format: CallFormat | None = None  # None: the template writes no calls, or `unknown` ones
    takes_json_text: bool = False  # the template wants a call's arguments as a string
    unknown: str | None = None  # a sample of a format that cannot be read


@dataclass(frozen=True)
class Style:
    """What a chat template does with tools and reasoning."""

    calls: CallStyle
    reasoning: Reasoning | None
    shows_tools: bool
    takes_system: bool

    @property
    def uses_fallback(self) -> bool:
        """Whether the template has no way to write a call, so that calls are written in the messages' text."""
        return not (self.calls.format or self.calls.unknown)

    @property
    def call_format(self) -> CallFormat:
        return self.calls.format or formats.TAGGED_JSON


def find_style(template: ChatTemplate, added_tokens: Collection[str]) -> Style:
    with_tools = template.with_variables({"tools": [{"type": "function", "function": FUNCTION}]})
    prompt = _render(with_tools, [QUESTION], add_generation_prompt=True)
    if formats.HARMONY_ANSWER in _render(template, [QUESTION, {"role": "assistant", "content": VALUE}]):
        calls = CallStyle(formats.HARMONY_CALLS)
        reasoning: Reasoning | None = formats.HARMONY_REASONING
    else:
        calls = _call_style(with_tools, prompt)
        known = formats.REASONING_FORMATS
        reasoning = next(
            (tags for tags in known if tags.closing in template.source or tags.closing in added_tokens), None
        )
    return Style(calls, reasoning, shows_tools=NAME in prompt, takes_system=_takes_system(template))


def _call_style(template: ChatTemplate, prompt: str) -> CallStyle:
    """Find the format whose reader gets back the call that the template writes."""
    unknown = None
    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):
        call = {"id": CALL_ID, "type": "function", "function": {"name": NAME, "arguments": arguments}}
        text = _render(template, [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])
        if VALUE not in text:
            continue
        answer = text.removeprefix(prompt) if text.startswith(prompt) else text.rpartition(QUESTION["content"])[2]
        answer = answer.replace(f"[CALL_ID]{CALL_ID}", "")  # the ids in a history are not written by the model
        if readable := [format for format in formats.CALL_FORMATS if _reads_probe(format, answer)]:
            # Some formats differ only in their spacing.
            best = max(readable, key=lambda format: format.write([(NAME, ARGUMENTS)]).partition(VALUE)[0] in answer)
            return CallStyle(best, takes_json_text=isinstance(arguments, str))
        unknown = unknown or answer.strip()[:SAMPLE_CHARACTERS]
    return CallStyle(unknown=unknown)


def _reads_probe(format: CallFormat, answer: str) -> bool:
    delta = Delta(0)
    OutputReader(Layout(Markers({}, (), ()), calls=format, functions={NAME: FUNCTION})).push(answer, True, delta)
    with suppress(ValueError):
        return [json.loads(call.arguments) for call in delta.calls] == [ARGUMENTS]
    return False


def _takes_system(template: ChatTemplate) -> bool:
    try:
        render_conversation(template, [{"role": "system", "content": VALUE}, QUESTION])
    except KvplugError:
        return False
    return True


def _render(template: ChatTemplate, messages: Sequence[Json], add_generation_prompt: bool = False) -> str:
    try:
        return template.render(messages, add_generation_prompt)
    except KvplugError:
        return ""
