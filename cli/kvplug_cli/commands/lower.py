from pathlib import Path
from typing import Annotated

import typer

from kvplug_cli.options import JsonFlag
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_result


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
    fields = {"output": str(output), "nodes_lowered": replaced}
    print_result(fields, [f"Lowered {replaced} nodes, and wrote {output}."], as_json)
