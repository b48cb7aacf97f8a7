"""Finding which texts of a conversation a chat template renders, by rendering marks in their place."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvplug.errors import KvplugError
from kvplug.runtime.text.chat import ChatTemplate
from kvplug.runtime.text.messages import Message, as_one_part, as_parts, as_string, texts_of, with_texts

MARK = re.compile(r"kvplug\d+x\d+x")
# No template reads this field of a part. It shows only if the list of parts is printed as if it were a string.
DECOY = "kvplug_decoy"


@dataclass(frozen=True)
class Outline:
    messages: Sequence[Message]
    marked: Sequence[Message]  # the same, with a mark for each text
    rendered: list[tuple[int, int]]  # the (message, part) of each text that is rendered, in the template's order

    def left_out(self) -> list[int]:
        """Return the indices of the messages that have text which is not rendered."""
        rendered = set(self.rendered)
        return [
            index
            for index, message in enumerate(self.messages)
            if any(text.strip() and (index, part) not in rendered for part, text in enumerate(texts_of(message)))
        ]


def best_outline(template: ChatTemplate, messages: Sequence[Message]) -> Outline:
    """Outline the messages with their content in the form, strings or parts, of which the template renders most."""
    outlines = []
    for form in _forms(messages):
        marked = [_marked(index, message) for index, message in enumerate(form)]
        text = try_render(template, marked)
        if text is None or DECOY in text:
            continue
        places = {
            mark: (index, part) for index, message in enumerate(marked) for part, mark in enumerate(texts_of(message))
        }
        found = dict.fromkeys(MARK.findall(text.lower()))
        outline = Outline(form, marked, [places[mark] for mark in found if mark in places])
        if not outline.left_out():
            return outline
        outlines.append(outline)
    if outlines:
        return min(outlines, key=lambda outline: len(outline.left_out()))
    # The template refuses the conversation, or needs the real texts. Rendering those tells which.
    strings = [as_string(message) for message in messages]
    return Outline(strings, strings, [(index, 0) for index in range(len(strings))])


def try_render(template: ChatTemplate, messages: Sequence[Message]) -> str | None:
    try:
        return template.render(messages)
    except KvplugError:
        return None


def _forms(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    yield [message if message.get("content") else as_string(message) for message in messages]  # [] would be printed
    yield [as_string(message) for message in messages]
    for typed in (as_parts, as_one_part):
        yield [typed(message) for message in messages]
        # Templates of models that take images often read parts in some roles alone.
        yield [as_string(message) if message["role"] == "system" else typed(message) for message in messages]
        yield [typed(message) if message["role"] == "user" else as_string(message) for message in messages]


def _marked(index: int, message: Message) -> Message:
    marked = with_texts(message, (f"kvplug{index}x{part}x" for part in range(len(texts_of(message)))))
    if isinstance(marked["content"], str):
        return marked
    return {**marked, "content": [{**part, DECOY: ""} for part in marked["content"]]}
