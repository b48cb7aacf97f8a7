"""Results go to standard output; progress and errors go to standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import typer
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from kvplug.errors import KvplugError
from kvplug_cli.text import print_json, printable

Progress = Callable[[str], object]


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


@contextmanager
def showing_progress(animated: bool = True) -> Iterator[Progress]:
    """On a terminal only. An animation has a thread of its own, which would disturb a benchmark."""
    console = Console(file=sys.stderr)
    with Live(console=console, transient=True, auto_refresh=animated, redirect_stdout=False) as live:
        yield lambda stage: live.update(Spinner("dots", Text(stage)) if animated else Text(stage), refresh=True)
