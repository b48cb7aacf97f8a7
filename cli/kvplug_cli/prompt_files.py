"""Prompts from a file: lines of text, JSON Lines, or a JSON array."""

import json
import re
import reprlib
import sys
import warnings
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
KEYS = {"prompt", "messages"}
# The first of an array's lines: a bracket alone, or with items that end in a comma.
ARRAY_START = re.compile(r'\[\s*(\{|["{].*,)?')
FORMS = "Write one prompt a line, or one array of prompts in a .json file."


def read_prompts(path: Path) -> dict[str, Any]:
    """Read the prompts, by their places in the file, such as "line 3" or "item 2". `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise KvplugError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise KvplugError(f"{path} is not in UTF-8. Save it as that.") from None
    # Not splitlines(), which also cuts at characters that a prompt may hold.
    rows = [trimmed(row) for row in re.split(r"\r\n?|\n", text)]
    lines = {number: row for number, row in enumerate(rows, 1) if row}
    if not lines:
        raise KvplugError(f"{path} holds no prompt.")
    if _is_one_document(path, list(lines.values())):
        document = _parsed(path, "\n".join(rows), first_line=1)
        items = document if _is_array_of_prompts(document) else [document]
        values = {f"item {number}": item for number, item in enumerate(items, 1)}
    elif path.suffix.lower() in JSON_SUFFIXES or _is_record(_json_or_none(next(iter(lines.values())))):
        values = {f"line {number}": _parsed(path, line, first_line=number) for number, line in lines.items()}
    else:
        return {f"line {number}": line for number, line in lines.items()}
    records = {place: _record(f"{place.capitalize()} of {path}", value) for place, value in values.items()}
    if unused := {key for record in records.values() for key in record} - KEYS:
        warnings.warn(f"These fields of {path} are not used: {', '.join(sorted(unused))}.", stacklevel=1)
    return {place: record.get("prompt", record.get("messages")) for place, record in records.items()}


def trimmed(line: str) -> str:
    """Strip spaces and a byte order mark, which concatenated files have on later lines too."""
    return line.removeprefix("\N{BYTE ORDER MARK}").strip()


def _is_one_document(path: Path, lines: list[str]) -> bool:
    """Tell whether the lines together are meant as one JSON value. A pipe has no suffix to go by."""
    suffix = path.suffix.lower()
    whole = _json_or_none("\n".join(lines))
    if len(lines) > 1:
        if isinstance(whole, list | dict):
            return True
        # A damaged array is refused, and not run line by line.
        if suffix == ".json":
            return _json_or_none(lines[0]) is None
        return bool(ARRAY_START.fullmatch(lines[0]))
    if suffix == ".json":
        return _is_array_of_prompts(whole)
    if suffix or not isinstance(whole, list):
        return False
    # In a pipe, a line such as [1, 2, 3] or [[1], [2]] is text to continue.
    return any(isinstance(item, str) or _has_messages_or_prompt(item) for item in whole)


def _has_messages_or_prompt(item: object) -> bool:
    return bool(item) and (_is_record(item) or _is_conversation(item) or _is_conversation([item]))


def _is_array_of_prompts(value: object) -> bool:
    """Tell whether a value holds several prompts. A list of token ids or of messages is a single one."""
    return isinstance(value, list) and not _is_tokens(value) and not _is_conversation(value)


def _is_tokens(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value)


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and bool(KEYS & value.keys())


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _parsed(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise KvplugError(f"Line {line} of {path} is not JSON: {getattr(error, 'msg', error)}. {FORMS}") from None


def _record(where: str, value: Any) -> dict[str, Any]:
    """Return a value of the file as an object that has one valid prompt."""
    record = value if isinstance(value, dict) else {"prompt": value}
    if len(keys := KEYS & record.keys()) != 1:
        raise KvplugError(f'{where} must have either "prompt" or "messages".')
    prompt = record[keys.pop()]
    if prompt in ("", []):
        raise KvplugError(f"{where} has an empty prompt.")
    if _is_conversation(prompt):
        for role in (message["role"] for message in prompt):
            # Many templates silently leave out a message whose role they do not know.
            if not (isinstance(role, str) and re.fullmatch("[a-z_]+", role)):
                raise KvplugError(f"{where} has the role {role!r}, but roles are spelled like 'user' and 'assistant'.")
    elif not (isinstance(prompt, str) or _is_tokens(prompt)):
        raise KvplugError(
            f"{where} holds {reprlib.repr(prompt)}, but a prompt is a string, a list of messages or a list of token "
            f"ids. {FORMS}"
        )
    return record
