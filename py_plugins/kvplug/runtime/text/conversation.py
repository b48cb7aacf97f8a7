"""Rendering a conversation so that no message's text or role is silently lost."""

import re
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from functools import partial

from kvplug.errors import InputError
from kvplug.runtime.text.chat import ChatTemplate
from kvplug.runtime.text.messages import Message, texts_of
from kvplug.runtime.text.outline import Outline, best_outline, try_render

TURN_ROLES = ("user", "assistant")
ROLE_MARK = re.compile(r"kvplugrole(\d+)x", re.IGNORECASE)
# What templates change on purpose: spacing, and the escapes of a JSON string.
LAYOUT = re.compile(r"\\[nrt]|[\\\s]")
TURN_MARK = "kvplugturn"


def render_conversation(template: ChatTemplate, messages: Sequence[Message]) -> str:
    """Render the messages, or raise `InputError` if the template drops or changes one.

    The number of renderings does not grow with the messages.
    """
    outline = best_outline(template, messages)
    text = template.render(outline.messages)
    _check_left_out(outline)
    _check_roles(template, outline.marked)
    _check_turn_order(template, outline.marked)
    _check_tool_calls(template, outline.messages, text)
    _check_tools(template, outline.messages, text)
    _check_texts(template, outline, text)
    return text


def _check_left_out(outline: Outline) -> None:
    """Refuse messages that are not rendered, or warn if the template limits the number of turns."""
    messages = outline.messages
    left_out = outline.left_out()
    if any(messages[index].get("tool_calls") for index in left_out):
        warnings.warn("The model's chat template leaves out the text that comes with a tool call.", stacklevel=1)
        left_out = [index for index in left_out if not messages[index].get("tool_calls")]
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

    render_as = partial(_render_as, template, messages)
    text = render_as({})
    marks = {role: f"kvplugrole{number}x" for number, role in enumerate(others)}
    printed = {int(number) for number in ROLE_MARK.findall(render_as(marks) or "")}
    # Each role that passes here has a branch of its own, so the template's size bounds this loop.
    for role in (role for number, role in enumerate(others) if number not in printed):
        if role == "system":
            # A template without a system turn may give its text to the user, but not to the assistant.
            is_lost = render_as({role: "assistant"}) == text and render_as({role: "user"}) != text
        else:
            # A template that refuses unknown roles may still give one that it lists the assistant's branch.
            is_lost = (render_as({role: marks[role]}) or render_as({role: "assistant"})) == text
        if is_lost:
            raise _lost_message("does not know the role of", messages, roles.index(role))


def _check_turn_order(template: ChatTemplate, messages: Sequence[Message]) -> None:
    """Refuse turns that do not alternate, if the template picks the speaker by a message's place."""
    roles = [message["role"] for message in messages]
    if _first_out_of_turn(roles, 0) is None:
        return
    probe = try_render(template, [{"role": "user", "content": TURN_MARK}] * 4) or ""
    gaps = probe.split(TURN_MARK)[1:-1]
    if len(gaps) != 3 or not gaps[0] == gaps[2] != gaps[1]:
        return
    has_system_turn = _render_as(template, messages, {"system": "user"}) != try_render(template, messages)
    index = _first_out_of_turn(roles, int(roles[0] == "system" and has_system_turn))
    if index is not None:
        remedy = "It takes the user and the assistant in turn, and the user first."
        raise _lost_message("changes the role of", messages, index, remedy)


def _first_out_of_turn(roles: Sequence[str], start: int) -> int | None:
    return next((at for at in range(start, len(roles)) if roles[at] != TURN_ROLES[(at - start) % 2]), None)


def _check_tool_calls(template: ChatTemplate, messages: Sequence[Message], text: str) -> None:
    calling = [index for index, message in enumerate(messages) if message.get("tool_calls")]
    if not calling:
        return
    without = [{name: value for name, value in message.items() if name != "tool_calls"} for message in messages]
    if try_render(template, without) == text:
        raise _lost_message("leaves out the tool calls of", messages, calling[0], "Write them in its content.")


def _check_tools(template: ChatTemplate, messages: Sequence[Message], text: str) -> None:
    if template.variables["tools"] and try_render(template.with_variables({"tools": None}), messages) == text:
        raise InputError("tools", "are left out by the model's chat template.", "Describe them in a message.")


def _check_texts(template: ChatTemplate, outline: Outline, text: str) -> None:
    """Refuse a text that is not rendered whole, and warn of one whose spacing, quoting or markers are changed."""
    texts = [texts_of(message) for message in outline.messages]
    compact = LAYOUT.sub("", text)
    compact_position = 0
    position = 0
    for index, part in outline.rendered:
        given = texts[index][part]
        pieces = template.split_at_markers(given)
        if outline.messages[index]["role"] == "assistant":
            given = pieces[-1]  # what precedes a marker such as </think> is reasoning, which templates strip
            pieces = [given]
        for piece in pieces:
            compact_position = _end_of(LAYOUT.sub("", piece), compact, compact_position)
            if compact_position < 0:
                remedy = "To write the prompt yourself, give it as text and turn chat off."
                raise _lost_message("cuts or changes the text of", outline.messages, index, remedy)
        if position >= 0:
            position = _end_of(given.strip(), text, position)
    if position < 0:
        warnings.warn("The model's chat template changes the spacing, quoting or markers in a message.", stacklevel=1)


def _end_of(piece: str, text: str, start: int) -> int:
    """Return where the first occurrence of `piece` from `start` on ends, or -1."""
    found = text.find(piece, start)
    return found if found < 0 else found + len(piece)


def _render_as(template: ChatTemplate, messages: Sequence[Message], renamed: Mapping[str, str]) -> str | None:
    changed = [{**message, "role": renamed.get(message["role"], message["role"])} for message in messages]
    return try_render(template, changed)


def _lost_message(
    verb: str, messages: Sequence[Message], index: int, remedy: str = "Give its text a role that the template renders."
) -> InputError:
    message = f"messages[{index}], whose role is {reprlib.repr(messages[index]['role'])}"
    return InputError("prompt", f"cannot be rendered: the model's chat template {verb} {message}.", remedy)
