import sys
from pathlib import Path
from typing import Annotated

import typer

from kvplug.ort.library import selected_kernels
from kvplug_cli.models import model_folder
from kvplug_cli.options import BackendName, JsonFlag
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_result, printable


def compare(
    model: Annotated[
        str, typer.Argument(help="A model folder, an ONNX file, or a transformers model to export on first use.")
    ],
    backend: Annotated[
        list[BackendName] | None, typer.Option(help="Repeatable, and each must run. Default: all that can.")
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(help="The model whose lowered form gives the expected outputs. Default: MODEL.")
    ] = None,
    atol: Annotated[float, typer.Option(min=0, help="A value passes if it is this close to the lowered one,")] = 1e-3,
    rtol: Annotated[float, typer.Option(min=0, help="or this close as a share of it.")] = 1e-5,
    seed: Annotated[int, typer.Option(min=0, help="For the random steps.")] = 1,
    text: Annotated[
        Path | None, typer.Option(help="For a quantised folder in format 1 or 2: the --text that it was made with.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare kvplug's kernels with standard ONNX ops through Polygraphy, and the model with its stored reference."""
    from kvplug_cli.compare.report import report_fields, report_text, why_not_passed
    from kvplug_cli.compare.run import run_checks
    from kvplug_export.io.onnx_files import model_file

    kernels = selected_kernels()
    file = model_file(Path(model) if Path(model).is_file() else model_folder(model))
    asked = [name.value for name in backend or ()]
    with showing_progress() as progress:
        report = run_checks(file, reference, asked, atol=atol, rtol=rtol, seed=seed, text=text, progress=progress)
    print_result(report_fields(report, kernels), report_text(report), as_json)
    if reason := why_not_passed(report):
        print(printable(f"kvplug: {reason}"), file=sys.stderr)
        raise typer.Exit(1)
