"""Rendering a conversation so that no message's text or role is silently lost."""

import re
import reprlib
import warnings
from collections.abc import Mapping, Sequence

from kvplug.errors import InputError
from kvplug.runtime.text.chat import ChatTemplate
from kvplug.runtime.text.messages import Message, texts_of
from kvplug.runtime.text.outline import Outline, best_outline, try_render

TURN_ROLES = ("user", "assistant")
ROLE_MARK = re.compile(r"kvplugrole(\d+)x", re.IGNORECASE)
WORD = re.compile(r"\w+|\S")


def render_conversation(template: ChatTemplate, messages: Sequence[Message]) -> str:
    """Render the messages, or raise `InputError` if the template drops or changes one.

    The number of renderings does not grow with the messages.
    """
    outline = best_outline(template, messages)
    text = template.render(outline.messages)
    _check_left_out(outline)
    _check_roles(template, outline.marked)
    _check_texts(template, outline, text)
    return text


def _check_left_out(outline: Outline) -> None:
    """Refuse messages that are not rendered, or warn if the template limits the number of turns."""
    messages = outline.messages
    left_out = outline.left_out()
    rendered_roles = {messages[index]["role"] for index, _ in outline.rendered}
    for index in left_out:
        role = messages[index]["role"]
        if role not in rendered_roles:
            raise _lost_message("leaves out", messages, index)
        if role not in TURN_ROLES:
            raise _lost_message("leaves out", messages, index, "Join it to the one of that role that is rendered.")
    if left_out:
        # The template knows these roles, so it limits the number of turns on purpose.
        warnings.warn(
            f"The model's chat template keeps only some turns: it leaves out {len(left_out)} of the messages.",
            stacklevel=1,
        )


def _check_roles(template: ChatTemplate, messages: Sequence[Message]) -> None:
    """Refuse a role that falls into the template's branch for another one."""
    roles = [message["role"] for message in messages]
    others = [role for role in dict.fromkeys(roles) if role not in TURN_ROLES]
    if not others:
        return

    def render_as(renamed: Mapping[str, str]) -> str | None:
        changed = [{**message, "role": renamed.get(message["role"], message["role"])} for message in messages]
        return try_render(template, changed)

    text = render_as({})
    marks = {role: f"kvplugrole{number}x" for number, role in enumerate(others)}
    printed = {int(number) for number in ROLE_MARK.findall(render_as(marks) or "")}
    # Each role that passes here has a branch of its own, so the template's size bounds this loop.
    for role in (role for number, role in enumerate(others) if number not in printed):
        if role == "system":
            # A template without a system turn may give its text to the user, but not to the assistant.
            is_lost = render_as({role: "assistant"}) == text and render_as({role: "user"}) != text
        else:
            is_lost = render_as({role: marks[role]}) == text
        if is_lost:
            raise _lost_message("does not know the role of", messages, roles.index(role))


def _check_texts(template: ChatTemplate, outline: Outline, text: str) -> None:
    """Look for the messages' words in order, which allows for trimming, and for quoting as JSON."""
    texts = [texts_of(message) for message in outline.messages]
    position = 0
    for index, part in outline.rendered:
        pieces = template.split_at_markers(texts[index][part])
        if outline.messages[index]["role"] == "assistant":
            pieces = pieces[-1:]  # what precedes a marker such as </think> is reasoning, which templates strip
        for word in WORD.findall(" ".join(pieces)):
            position = text.find(word, position)
            if position < 0:
                remedy = "To write the prompt yourself, give it as text and turn chat off."
                raise _lost_message("cuts or changes the text of", outline.messages, index, remedy)
            position += len(word)


def _lost_message(
    verb: str, messages: Sequence[Message], index: int, remedy: str = "Give its text a role that the template renders."
) -> InputError:
    message = f"messages[{index}], whose role is {reprlib.repr(messages[index]['role'])}"
    return InputError("prompt", f"cannot be rendered: the model's chat template {verb} {message}.", remedy)
