from pathlib import Path
from typing import Annotated

import typer

from kvplug.cuda import driver
from kvplug.errors import KvplugError
from kvplug.files import check_writable
from kvplug.ort.library import selected_kernels
from kvplug_cli.gpu_bench.report import Report, gpu_report
from kvplug_cli.options import DeviceName, JsonFlag, ReportPath
from kvplug_cli.output import showing_progress
from kvplug_cli.selftest.backends import OnCpu
from kvplug_cli.selftest.suite import run_cases
from kvplug_cli.text import print_json, printable, write_json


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
            setting = {"device": "cpu", "kernels": selected_kernels()} | ({"cuda": no_gpu} if no_gpu else {})
            report = Report(setting, run_cases(OnCpu(), progress, only), [])
        else:
            report = gpu_report(progress, only)
    deliver(report, output, as_json)


def deliver(report: Report, output: Path | None, as_json: bool) -> None:
    print_json(report.as_json()) if as_json else report.print()
    if output:
        write_json(output, report.as_json())
    if report.selftest.failures:
        raise typer.Exit(1)


def _why_no_gpu() -> str | None:
    try:
        driver.bindings()
    except KvplugError as error:
        return printable(f"not tested. {error}")
    return None
