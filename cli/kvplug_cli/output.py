"""Results go to standard output; progress and errors go to standard error."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from kvplug.errors import KvplugError

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Progress = Callable[[str], object]

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def wrapper(**options: Any) -> None:
        try:
            command(**options)
        except BrokenPipeError:
            raise
        except (KvplugError, OSError, MemoryError) as error:
            message = f"Out of memory. {error}" if isinstance(error, MemoryError) else str(error)
            if options.get("as_json"):
                print_json({"error": message})
            print(f"kvplug: {printable(message)}", file=sys.stderr)
            raise typer.Exit(1) from None

    return wrapper


def printable(text: str) -> str:
    """Text from a model or a file must not drive the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_json(result: Any) -> None:
    print(json.dumps(_finite(result), indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


@contextmanager
def showing_progress(animated: bool = True) -> Iterator[Progress]:
    """On a terminal only. An animation has a thread of its own, which would disturb a benchmark."""
    console = Console(file=sys.stderr)
    with Live(console=console, transient=True, auto_refresh=animated, redirect_stdout=False) as live:
        yield lambda stage: live.update(Spinner("dots", Text(stage)) if animated else Text(stage), refresh=True)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
