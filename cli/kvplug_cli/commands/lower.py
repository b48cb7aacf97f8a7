from pathlib import Path
from typing import Annotated

import typer

from kvplug_cli.options import JsonFlag
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_json, printable


def lower(
    model: Annotated[Path, typer.Argument(help="A model folder, or an ONNX file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder, or one file if it ends in .onnx.")],
    as_json: JsonFlag = False,
) -> None:
    """Write a model again in standard ONNX ops, which stock ONNX Runtime runs."""
    import kvplug_export
    from kvplug_export.io.onnx_files import model_file

    source = model_file(model)
    with showing_progress() as progress:
        progress("Lowering")
        replaced = kvplug_export.lower(source, output)
    if as_json:
        print_json({"output": str(output), "nodes_lowered": replaced})
    else:
        print(printable(f"Lowered {replaced} nodes, and wrote {output}."))
