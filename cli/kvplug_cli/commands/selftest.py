from pathlib import Path
from typing import Annotated, Any

import typer

from kvplug.cuda import driver
from kvplug.errors import KvplugError
from kvplug.files import check_writable
from kvplug.ort.library import selected_kernels
from kvplug.testing.backends import OnCpu
from kvplug.testing.cases import CASES
from kvplug.testing.suite import bound, run_cases
from kvplug_bench.gpu.report import Report, gpu_report
from kvplug_bench.gpu.tune import TuningReport
from kvplug_cli.options import DeviceName, JsonFlag, ReportPath
from kvplug_cli.output import showing_progress
from kvplug_cli.text import deliver_json


def selftest(
    device: Annotated[
        DeviceName | None, typer.Option(help="Default: cuda if there is a GPU, and otherwise cpu.", show_default=False)
    ] = None,
    only: Annotated[str, typer.Option(help="Run only the cases with this in their name.")] = "",
    output: ReportPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the kernels against the ops' definitions, on this machine."""
    check_writable(output)
    no_gpu = None if device else _why_no_gpu()
    with showing_progress() as progress:
        if device == DeviceName.cpu or no_gpu:
            setting: dict[str, Any] = {"device": "cpu", "kernels": selected_kernels()} | {
                "untested": {"cuda": no_gpu} if no_gpu else {}
            }
            report = Report(setting, run_cases(bound(CASES, OnCpu()), progress, only), [])
        else:
            report = gpu_report(progress, only)
    deliver(report, output, as_json)


def deliver(report: Report | TuningReport, output: Path | None, as_json: bool) -> None:
    if not deliver_json(report.as_json(), output, as_json):
        report.print()
    if not report.passed:
        raise typer.Exit(1)


def _why_no_gpu() -> str | None:
    try:
        driver.bindings()
    except KvplugError as error:
        return str(error)
    return None
