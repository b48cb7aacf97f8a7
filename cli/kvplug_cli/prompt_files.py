"""Prompts from a file, one a line: as text, or as JSON Lines."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
KEYS = {"prompt", "messages"}


def read_prompts(path: Path) -> dict[int, Any]:
    """By line number."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise KvplugError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise KvplugError(f"{path} is not in UTF-8. Save it as that.") from None
    # Not splitlines(), which also cuts at characters that a prompt may hold.
    lines = {number: line.strip() for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()}
    if not lines:
        raise KvplugError(f"{path} holds no prompt.")
    if path.suffix.lower() not in JSON_SUFFIXES:
        return lines
    values = {number: _parsed(f"Line {number} of {path}", line) for number, line in lines.items()}
    if unused := {key for value in values.values() for key in value} - KEYS:
        warnings.warn(f"These fields of {path} are not used: {', '.join(sorted(unused))}.", stacklevel=1)
    return {number: value.get("prompt", value.get("messages")) for number, value in values.items()}


def _parsed(where: str, line: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise KvplugError(f"{where} is not JSON: {getattr(error, 'msg', error)}. Write one prompt a line.") from None
    if not isinstance(value, dict):
        return {"prompt": value}
    if len(KEYS & value.keys()) != 1:
        raise KvplugError(f'{where} must have either "prompt" or "messages".')
    return value
