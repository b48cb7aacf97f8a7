"""What the self-test, the doctor and the benchmarks return for a command to print."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvplug.errors import KvplugError
from kvplug.testing.judge import Mismatch

Progress = Callable[[str], object]
Table = list[list[str]]


@dataclass(frozen=True)
class Report:
    data: dict[str, Any]  # what --json prints
    text: list[str | Table]  # the same for a reader, as lines and tables
    passed: bool = True


Save = Callable[[Report], object]  # takes each report of a run that is under way
# A report that is saved before a case has this as the case's failure, for it is the last one if the process dies.
INTERRUPTED = "The process crashed, hung or was stopped while this ran."


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, KvplugError | Mismatch) else f"{type(error).__name__}: {error}"
