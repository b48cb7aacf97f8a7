"""Results as text: tables and JSON."""

import json
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvplug.files import staged_file
from kvplug.testing.report import Report, Table

Lines = Sequence[str | Table]

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, so that text from a model or a file cannot drive the terminal."""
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


def print_result(fields: dict[str, Any], text: Lines, as_json: bool) -> None:
    """Print a command's result: its fields as JSON, or else its lines and tables."""
    print_report(Report(fields, list(text)), as_json)


def print_report(report: Report, as_json: bool = False, path: Path | None = None) -> None:
    """Print a report, and write it to `path` as JSON if there is one. Exit with 1 if it did not pass."""
    if as_json:
        print_json(report.data)
    if path:
        with staged_file(path) as staged:
            staged.write_text(json.dumps(_finite(report.data), indent=2) + "\n", encoding="utf-8")
    if not as_json:  # after the file, which a closed pipe must not cost
        for part in report.text:
            if isinstance(part, str):
                print(printable(part))
            else:
                print_table([[printable(cell) for cell in row] for row in part])
    if not report.passed:
        sys.exit(1)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
