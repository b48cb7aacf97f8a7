from pathlib import Path
from typing import Annotated

import typer

from kvplug.model.folder import MODEL_TYPES
from kvplug_cli.answering import Threads
from kvplug_cli.export_report import print_export
from kvplug_cli.models import export_quietly
from kvplug_cli.options import JsonFlag, KvCache, Speculative, Text, Weights


def export(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, or the folder of a transformers model.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model folder to write.")],
    dtype: Annotated[
        str, typer.Option(metavar="|".join(MODEL_TYPES), help="The type of the arithmetic and caches.")
    ] = "float32",
    speculative: Speculative = False,
    kv_cache: KvCache = None,
    weights: Weights = None,
    text: Text = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model, if it has any.")
    ] = False,
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Export a transformers model with kvplug's ops, and check it against its source."""
    error = export_quietly(
        model,
        output,
        dtype=dtype,
        speculative=speculative,
        kv_cache=kv_cache,
        weights=weights,
        text=text,
        trust_remote_code=trust_remote_code,
        threads=threads,
    )
    print_export(output, {"largest_logit_error": error}, [f"Exported {model} to {output}."], as_json)
