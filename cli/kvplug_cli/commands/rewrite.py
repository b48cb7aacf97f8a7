from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from kvplug.model.folder import TOKENIZER
from kvplug_cli.answering import Threads
from kvplug_cli.export_report import print_export
from kvplug_cli.options import JsonFlag, KvCache, Speculative, Text, Weights
from kvplug_cli.output import showing_progress


def rewrite(
    model: Annotated[Path, typer.Argument(help="An ONNX decoder with a KV cache, or its folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model folder to write.")],
    max_context: Annotated[
        int | None, typer.Option(help="The context length. Default: that of the config.json beside the model.")
    ] = None,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Skip the comparison with the source. kvplug.json records that.")
    ] = False,
    speculative: Speculative = False,
    kv_cache: KvCache = None,
    weights: Weights = None,
    text: Text = None,
    threads: Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Rewrite an ONNX model to use kvplug's ops, and check it against its source."""
    import kvplug_export

    with showing_progress() as progress:
        report = kvplug_export.rewrite(
            model,
            output,
            max_context=max_context,
            check=not no_check,
            speculative=speculative,
            kv_cache=kv_cache,
            weights=weights,
            text=text,
            threads=threads,
            progress=progress,
        )

    table = [["layer", "found", "at", "became ReshapeAndCache and XQAAttention with"]]
    table += [[str(index), layer.found, layer.node, _attributes(layer)] for index, layer in enumerate(report.layers)]
    recurrent = [["recurrent layer", "found", "at", "became"]]
    recurrent += [
        [str(index), layer.found, layer.node, f"{layer.op} with states of {list(layer.slot_shape)}"]
        for index, layer in enumerate(report.recurrent_layers)
    ]
    tables = [rows for rows in (table, recurrent) if len(rows) > 1]
    note = ", since nothing beside the model gives one. --max-context sets another" if report.context_assumed else ""
    lines = [f"The context is {report.max_context} tokens{note}."]
    if not (output / TOKENIZER).exists():
        lines.append(f"There is no {TOKENIZER} beside the model, so prompts must be token ids.")
    lines.append(f"Rewrote {model} to {output}.")
    print_export(output, {"checked": not no_check, **asdict(report)}, [*tables, *lines], as_json)


def _attributes(layer: Any) -> str:
    parts = [f"{layer.heads} heads over {layer.kv_heads} of size {layer.key_size}", f"scale {layer.scale:.4g}"]
    if layer.window:
        parts.append(f"window {layer.window}")
    if layer.softcap:
        parts.append(f"softcap {layer.softcap:g}")
    if layer.sinks:
        parts.append("sinks")
    return ", ".join(parts)
