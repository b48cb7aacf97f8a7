"""The messages of a conversation. Content is a string or a list of text parts, and beside tool calls may be None."""

from collections.abc import Iterable, Mapping
from typing import Any

Message = Mapping[str, Any]


def is_message(item: object) -> bool:
    if not (isinstance(item, Mapping) and isinstance(item.get("role"), str)):
        return False
    content = item.get("content")
    if content is None:
        return bool(item.get("tool_calls"))
    return isinstance(content, str) or (isinstance(content, list) and all(map(_is_text_part, content)))


def texts_of(message: Message) -> list[str]:
    if (content := message.get("content")) is None:
        return [""]
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def with_texts(message: Message, texts: Iterable[str]) -> Message:
    """Return the message with other texts, one for each that it has."""
    if not isinstance(message.get("content"), list):
        return {**message, "content": "".join(texts)}
    parts = [{**part, "text": text} for part, text in zip(message["content"], texts, strict=True)]
    return {**message, "content": parts}


def as_string(message: Message) -> Message:
    return {**message, "content": "\n".join(texts_of(message))}


def as_one_part(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": "\n".join(texts_of(message))}]}


def as_parts(message: Message) -> Message:
    return message if isinstance(message.get("content"), list) else as_one_part(message)


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
