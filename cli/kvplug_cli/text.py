"""Results as text: tables and JSON."""

import json
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvplug.files import staged_file

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a model or a file must not drive the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_answer(text: str) -> None:
    """Print a piece of an answer at once. A file or a pipe gets the text itself."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def print_json(result: Any) -> None:
    print(json.dumps(_finite(result), indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def write_json(path: Path, result: Any) -> None:
    with staged_file(path) as staged:
        staged.write_text(json.dumps(_finite(result), indent=2) + "\n", encoding="utf-8")


def deliver_json(result: Any, path: Path | None, printed: bool) -> bool:
    """Writes it if there is a path. Returns `printed`, for then nothing else may be."""
    if printed:
        print_json(result)
    if path:
        write_json(path, result)
    return printed


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
