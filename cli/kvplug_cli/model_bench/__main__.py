"""`python -m kvplug_cli.model_bench`"""

from pathlib import Path
from typing import Annotated

import typer

from kvplug.files import check_writable
from kvplug_bench.model.report import PART_NAMES, benchmark_model
from kvplug_cli.options import JsonFlag, ReportPath
from kvplug_cli.output import reporting_errors, showing_progress
from kvplug_cli.text import print_report

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
@reporting_errors
def model_bench(
    model: Annotated[Path, typer.Argument(help="A model folder.")],
    peer: Annotated[
        list[Path] | None,
        typer.Option(help="The same weights: a GGUF file, or a folder for OpenVINO or onnxruntime-genai. Repeatable."),
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(help="The unquantised export, to measure each model's loss.")
    ] = None,
    part: Annotated[
        list[str] | None, typer.Option(metavar="|".join(PART_NAMES), help="Repeatable. Default: all that can run.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="For every side. Default: all cores.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed runs of each implementation.")] = 3,
    output: ReportPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Time whole requests on the CPU, beside llama.cpp, OpenVINO or onnxruntime-genai."""
    check_writable(output)
    with showing_progress(animated=False) as progress:
        report = benchmark_model(model, peer or [], reference, part or [], threads, rounds, progress)
    print_report(report, as_json, output)


if __name__ == "__main__":
    app()
