from functools import partial
from typing import Annotated

import typer

from kvplug.files import check_writable
from kvplug.testing.selftest import run_selftest
from kvplug_cli.options import DeviceName, JsonFlag, ReportPath
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_report, save_report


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
    with showing_progress() as progress:
        report = run_selftest(device, only, progress, partial(save_report, output))
    print_report(report, as_json, output)
