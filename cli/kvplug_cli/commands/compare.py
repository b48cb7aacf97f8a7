import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kvplug.ort.library import selected_kernels
from kvplug_cli.models import model_folder
from kvplug_cli.options import BackendName, JsonFlag
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_json, print_table, printable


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
    as_json: JsonFlag = False,
) -> None:
    """Compare kvplug's kernels with standard ONNX ops through Polygraphy, and the model with its source."""
    from kvplug_cli.compared import open_backends
    from kvplug_cli.comparison import compare_with_lowered, compare_with_source, layer_of
    from kvplug_export.onnx_files import model_file

    kernels = selected_kernels()
    file = model_file(Path(model) if Path(model).is_file() else model_folder(model))
    with showing_progress() as progress:
        progress("Opening the back ends")
        backends, left_out = open_backends(file, [name.value for name in backend or ()])
        progress("Comparing with the lowered model")
        checks = compare_with_lowered(file, model_file(reference or file), backends, atol, rtol, seed)
        progress("Comparing with the source model's logits")
        checks += (source_checks := compare_with_source(file, backends))
    failed = [check for check in checks if check.different]
    layers = [layer for check in failed if (layer := layer_of(check.different[0])) is not None]

    if as_json:
        print_json(
            {
                "passed": not failed,
                "kernels": kernels,
                "backends": {name: ran.description for name, ran in backends.items()},
                "not_run": left_out,
                "first_differing_layer": min(layers, default=None),
                "source_checked": bool(source_checks),
                "checks": [asdict(check) for check in checks],
            }
        )
    else:
        rows = [["back end", "check", "against", "compared", "largest error", "result"]]
        for check in checks:
            result = f"{len(check.different)} differ, first {check.different[0]}" if check.different else "ok"
            error = "" if check.largest_error is None else f"{check.largest_error:.1e}"
            rows.append([check.backend or "", check.name, check.against, str(check.compared), error, printable(result)])
        print_table(rows)
        if not source_checks and not reference:
            print("The attributes and weights were not checked: that needs an export's folder, or a --reference.")
        for name, reason in left_out.items():
            print(printable(f"Not run: {name}. {reason}"))
        for name, ran in backends.items():
            verdict = "FAILED" if any(check.backend in (name, None) for check in failed) else "PASSED"
            print(f"{verdict} on {name}: {ran.description}.")
    if failed:
        first = failed[0]
        place = f" on {first.backend}" if first.backend else ""
        layer_note = f" The first layer whose cache differs is {min(layers)}." if layers else ""
        message = f"kvplug: {first.different[0]} differs{place} from the {first.against} model's.{layer_note}"
        print(printable(message), file=sys.stderr)
        raise typer.Exit(1)
