"""What the self-test, the doctor and the benchmarks return for a command to print."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Progress = Callable[[str], object]
Table = list[list[str]]


@dataclass(frozen=True)
class Report:
    data: dict[str, Any]  # what --json prints
    text: list[str | Table]  # the same for a reader, as lines and tables
    passed: bool = True
