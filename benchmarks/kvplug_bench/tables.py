"""Results as table cells."""

from collections.abc import Callable, Sequence

from kvplug.testing.report import Table
from kvplug_bench.harness import OURS, Result

LEGEND = "Medians in {}, and kvplug's speed over the fastest peer (lowest-highest round)"


def speedup_cell(speedup: float, low: float, high: float) -> str:
    return f"{speedup:.2f}x ({low:.2f}-{high:.2f})"


def comparison_table(results: Sequence[Result], unit: str, form: str, rates: Callable[[Result], str]) -> Table:
    """Return a row for each result, and a column for each implementation that has a time under the key `unit`."""
    names = list(dict.fromkeys(name for result in results for name in result[unit]))
    rows = [["", *names, "speed", f"{OURS}'s rate"]]
    for result in results:
        times = [format(result[unit][name], form) if name in result[unit] else "" for name in names]
        speed = speedup_cell(result["speedup"], *result["speedup_range"]) if result["fastest_peer"] else ""
        rows.append([result["title"], *times, speed, rates(result)])
    return rows


def skipped_peers(results: Sequence[Result], key: str) -> list[str]:
    """Return a line for each peer that some result lists under `key`, with its reason."""
    lines = (f"Not timed: {name}: {reason}" for result in results for name, reason in result[key].items())
    return list(dict.fromkeys(lines))
