"""Results go to standard output; progress and errors go to standard error."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

import typer
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from kvplug.errors import KvplugError
from kvplug.signals import unwinding_on_signals
from kvplug_cli.text import print_json, printable

Progress = Callable[[str], object]
COUNT = re.compile(r": [a-z ]*\d+ of \d+.*|[: ]*\d+ of \d+")
LOG_INTERVAL = 5  # seconds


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
def showing_progress(animated: bool = True, logged: bool = True) -> Iterator[Progress]:
    """Show the current stage on a terminal. In a pipe or a file, print a line for each stage if `logged`.

    An animation has a thread of its own, which would disturb a benchmark.
    """
    console = Console(file=sys.stderr)
    # Outermost, so that the terminal has its cursor back before a signal ends the process.
    with unwinding_on_signals():
        if not console.is_interactive:
            yield _stage_logger() if logged else lambda stage: None
            return
        with Live(console=console, transient=True, auto_refresh=animated, redirect_stdout=False) as live:
            yield lambda stage: live.update(Spinner("dots", Text(stage)) if animated else Text(stage), refresh=True)


def _stage_logger() -> Progress:
    """Return a function that prints each stage once, and then its count, such as "3 of 40", every few seconds."""
    printed: set[str] = set()
    stream = sys.stderr  # an export redirects it for a while, to silence the libraries
    last_line = time.monotonic()

    def log(stage: str) -> None:
        nonlocal last_line
        name = COUNT.sub("", stage)
        if name not in printed or (name != stage and time.monotonic() - last_line >= LOG_INTERVAL):
            printed.add(name)
            last_line = time.monotonic()
            with suppress(OSError):  # the work goes on without a reader
                print(printable(stage), file=stream, flush=True)

    return log
