from pathlib import Path
from typing import Annotated

import typer

from kvplug.model.folder import read_manifest
from kvplug_cli.answering import Threads
from kvplug_cli.export_report import loss_fields, loss_lines
from kvplug_cli.options import Bits, JsonFlag, KvCache, Text, Weights
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_result


def quantise(
    model: Annotated[Path, typer.Argument(help="A model folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model folder to write. It may be the same.")],
    kv_cache: KvCache = None,
    weights: Weights = None,
    bits: Bits = None,
    text: Text = None,
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Quantise a model folder's weights or cache, and report what that costs."""
    import kvplug_export

    with showing_progress() as progress:
        kvplug_export.quantise(
            model, output, kv_cache=kv_cache, weights=weights, bits=bits, text=text, threads=threads, progress=progress
        )
    manifest = read_manifest(output)
    lines = [f"Quantised {model} to {output}.", *loss_lines(manifest)]
    print_result({"output": str(output), **loss_fields(manifest)}, lines, as_json)
