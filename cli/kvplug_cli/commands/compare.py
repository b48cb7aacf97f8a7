import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kvplug.ort.library import selected_kernels
from kvplug_cli.models import model_folder
from kvplug_cli.options import JsonFlag
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_json, print_table, printable


def compare(
    model: Annotated[
        str, typer.Argument(help="A model folder, an ONNX file, or a transformers model to export on first use.")
    ],
    reference: Annotated[
        Path | None, typer.Option(help="The model whose lowered form gives the expected outputs. Default: MODEL.")
    ] = None,
    atol: Annotated[float, typer.Option(min=0, help="A value passes if it is this close to the lowered one,")] = 1e-3,
    rtol: Annotated[float, typer.Option(min=0, help="or this close as a share of it.")] = 1e-5,
    seed: Annotated[int, typer.Option(min=0, help="For the random steps.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Compare kvplug's kernels with standard ONNX ops through Polygraphy, and the model with its source."""
    from kvplug_cli.comparison import compare_with_lowered, compare_with_source
    from kvplug_export.onnx_files import model_file

    kernels = selected_kernels()
    file = model_file(Path(model) if Path(model).is_file() else model_folder(model))
    with showing_progress() as progress:
        progress("Comparing with the lowered model")
        checks = compare_with_lowered(file, model_file(reference or file), atol, rtol, seed)
        progress("Comparing with the source model's logits")
        checks += (source_checks := compare_with_source(file))
    failed = [check for check in checks if check.different]

    if as_json:
        print_json(
            {
                "passed": not failed,
                "kernels": kernels,
                "source_checked": bool(source_checks),
                "checks": [asdict(check) for check in checks],
            }
        )
    else:
        rows = [["check", "against", "compared", "largest error", "result"]]
        for check in checks:
            result = f"{len(check.different)} differ" if check.different else "ok"
            error = "" if check.largest_error is None else f"{check.largest_error:.1e}"
            rows.append([check.name, check.against, str(check.compared), error, result])
        print_table(rows)
        if not source_checks and not reference:
            print("The attributes and weights were not checked: that needs an export's folder, or a --reference.")
        print(f"{'FAILED' if failed else 'PASSED'} on ONNX Runtime, with the {kernels} kernels.")
    if failed:
        first = failed[0]
        message = f"kvplug: {first.different[0]} differs from the {first.against} model's."
        print(printable(message), file=sys.stderr)
        raise typer.Exit(1)
