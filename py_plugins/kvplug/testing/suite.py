"""Running the cases, and saying what came of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvplug.errors import KvplugError
from kvplug.testing.backends import Backend
from kvplug.testing.judge import Mismatch

# After a fault on the device, every later call in the process fails too.
MOST_FAILURES = 10

Runs = dict[str, Callable[[], None]]


@dataclass(frozen=True)
class Outcome:
    cases: int
    passed: int
    failures: dict[str, str]

    def __str__(self) -> str:
        lines = [f"FAILED {name}: {reason}" for name, reason in self.failures.items()]
        unrun = self.cases - self.passed - len(self.failures)
        return "\n".join(
            [*lines, f"{self.passed} of {self.cases} cases pass" + (f"; {unrun} not run" if unrun else "")]
        )


def bound(cases: Mapping[str, Callable[[Any], None]], backend: Backend) -> Runs:
    return {name: partial(case, backend) for name, case in cases.items()}


def run_cases(cases: Runs, progress: Callable[[str], object], matching: str = "") -> Outcome:
    chosen = {name: case for name, case in cases.items() if matching in name}
    if not chosen:
        raise KvplugError(f"No case has '{matching}' in its name. One that exists: '{next(iter(cases))}'.")
    passed, failures = 0, dict[str, str]()
    for number, (name, case) in enumerate(chosen.items(), 1):
        progress(f"Case {number} of {len(chosen)}: {name}")
        try:
            case()
            passed += 1
        except (Mismatch, KvplugError) as error:
            failures[name] = str(error)
        if len(failures) == MOST_FAILURES:
            break
    return Outcome(len(chosen), passed, failures)
