"""Prompts from a file, one a line: as text, or as JSON Lines."""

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


def read_prompts(path: Path) -> dict[int, Any]:
    """By line number. `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise KvplugError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise KvplugError(f"{path} is not in UTF-8. Save it as that.") from None
    # Not splitlines(), which also cuts at characters that a prompt may hold.
    lines = {number: line for number, line in enumerate(map(trimmed, re.split(r"\r\n?|\n", text)), 1) if line}
    if not lines:
        raise KvplugError(f"{path} holds no prompt.")
    if path.suffix.lower() not in JSON_SUFFIXES and not _is_record(next(iter(lines.values()))):
        return lines
    values = {number: _parsed(f"Line {number} of {path}", line) for number, line in lines.items()}
    if unused := {key for value in values.values() for key in value} - KEYS:
        warnings.warn(f"These fields of {path} are not used: {', '.join(sorted(unused))}.", stacklevel=1)
    return {number: value.get("prompt", value.get("messages")) for number, value in values.items()}


def trimmed(line: str) -> str:
    """Files that were joined have a byte order mark on later lines too."""
    return line.removeprefix("\N{BYTE ORDER MARK}").strip()


def _is_record(line: str) -> bool:
    """A pipe has no suffix to go by."""
    try:
        return line.startswith("{") and bool(KEYS & json.loads(line).keys())
    except (ValueError, RecursionError):
        return False


def _parsed(where: str, line: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise KvplugError(f"{where} is not JSON: {getattr(error, 'msg', error)}. Write one prompt a line.") from None
    record = value if isinstance(value, dict) else {"prompt": value}
    if len(keys := KEYS & record.keys()) != 1:
        raise KvplugError(f'{where} must have either "prompt" or "messages".')
    _check_prompt(where, record[keys.pop()])
    return record


def _check_prompt(where: str, prompt: object) -> None:
    if prompt in ("", []):
        raise KvplugError(f"{where} has an empty prompt.")
    if isinstance(prompt, list) and all(isinstance(item, dict) and "role" in item for item in prompt):
        for role in (message["role"] for message in prompt):
            # Many templates leave out, without a word, a message whose role they do not know.
            if not (isinstance(role, str) and re.fullmatch("[a-z_]+", role)):
                raise KvplugError(f"{where} has the role {role!r}, but roles are spelled like 'user' and 'assistant'.")
    elif not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(item) is int for item in prompt))):
        raise KvplugError(
            f"{where} holds {reprlib.repr(prompt)}, but a prompt is a string, a list of messages or a list of token "
            "ids. Write one prompt a line."
        )
