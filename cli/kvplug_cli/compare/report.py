"""The result of `kvplug compare`, as a table and as JSON."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kvplug_cli.compare.run import Report
from kvplug_cli.compare.steps import layer_of
from kvplug_cli.text import Lines
from kvplug_export.verify.checks import Check
from kvplug_export.verify.policy import Measure, Result


def report_fields(report: Report, kernels: str) -> dict[str, Any]:
    logits = [check for check in report.checks if check.name == "sequences"]
    return {
        "passed": report.result() == Result.PASSED,
        "result": report.result(),
        "kernels": kernels,
        "backends": report.backends,
        "not_run": report.not_run,
        "first_differing_layer": _first_differing_layer(report),
        "source_checked": bool(logits) and all(check.result != Result.NOT_CHECKED for check in logits),
        "edited": report.edited,
        "notes": report.notes,
        "checks": [
            asdict(check) | {"measures": [asdict(measure) | {"holds": measure.holds} for measure in check.measures]}
            for check in report.checks
        ],
    }


def report_text(report: Report) -> Lines:
    rows = [["back end", "check", "against", "compared", "measure", "value", "limit", "result"]]
    for check in report.checks:
        title = [check.backend or "", check.name, check.against, str(check.compared)]
        for cells in [_cells(check, measure) for measure in _shown(check.measures)] or [["", "", "", check.result]]:
            rows.append([*title, *cells])
            title = [""] * len(title)
    notes = [*(check.note for check in report.checks if check.note), *report.notes]
    notes += [f"Not run: {name}. {reason}" for name, reason in report.not_run.items()]
    results = [f"{report.result(name).upper()} on {name}: {about}." for name, about in report.backends.items()]
    return [rows, *dict.fromkeys(notes), *results]


def why_not_passed(report: Report) -> str:
    """Return the first cause, or "" if every check passed."""
    failed = [check for check in report.checks if check.result == Result.FAILED]
    if not failed:
        return next((f"Not checked. {check.note}" for check in report.checks if check.result != Result.PASSED), "")
    if files := [check for check in failed if check.name == "files"]:
        return f"{files[0].note} Restore the folder, or export the model again."
    first = failed[0]
    if first.name == "perplexity":
        return first.note
    place = f" on {first.backend}" if first.backend else ""
    layer = _first_differing_layer(report)
    layer_note = "" if layer is None else f" The first layer whose cache differs is {layer}."
    return f"{first.different[0]} differs{place} from the {first.against} model's.{layer_note}"


def _first_differing_layer(report: Report) -> int | None:
    layers = (layer_of(check.different[0]) for check in report.checks if check.different)
    return min((layer for layer in layers if layer is not None), default=None)


def _shown(measures: Sequence[Measure]) -> list[Measure]:
    """Pick the measures of the logits, and of one other output: the first that fails, or the nearest to failing."""
    others = [measure for measure in measures if measure.output != "logits"]
    worst = max(others, key=_share_of_limit).output if others else None
    return [measure for measure in measures if measure.output in ("logits", worst)]


def _share_of_limit(measure: Measure) -> float:
    if not measure.holds:
        return math.inf
    return measure.value / measure.limit if measure.limit else 0


def _cells(check: Check, measure: Measure) -> list[str]:
    result = "FAILED" if not measure.holds else "not checked" if check.result == Result.NOT_CHECKED else "ok"
    limit = f"{'>=' if measure.is_minimum else '<='} {measure.formatted(measure.limit)}"
    return [f"{measure.output}: {measure.name}", measure.formatted(measure.value), limit, result]
