from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kvplug.cuda import driver
from kvplug.errors import KvplugError
from kvplug.model.folder import read_manifest
from kvplug.trt import register
from kvplug.trt.library import is_rtx, product
from kvplug.trt.metadata import ENGINE
from kvplug.trt.profiles import choose_sizes
from kvplug_cli.models import model_folder
from kvplug_cli.options import JsonFlag
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_result

SUFFIXES = (".engine", ".plan", ".trt")


def _size(text: str) -> object:
    return typer.Option(min=1, max=2**31 - 1, help=text, show_default=False)


def build(
    model: Annotated[str, typer.Argument(help="A model folder, or a transformers model to export on first use.")],
    max_batch: Annotated[int | None, _size("Sequences in a step. Default: 64, or 4 without plugins.")] = None,
    max_tokens: Annotated[int | None, _size("Tokens in a step. Default: 2,048, or 256 without plugins.")] = None,
    max_context: Annotated[int | None, _size("Tokens of a sequence. Default: up to 8,192, or 1,024.")] = None,
    block_size: Annotated[int | None, _size("Tokens in a block of the cache. Default: 16.")] = None,
    num_blocks: Annotated[int | None, _size("The most blocks in a pool. Default: a full batch, if it fits.")] = None,
    plugins: Annotated[bool, typer.Option(help="Without them, build the lowered model, which is slow.")] = True,
    alias_caches: Annotated[
        bool, typer.Option("--alias-caches", help="Declare caches as updated in place (a TensorRT preview feature).")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help=f"Default: {ENGINE} in the folder, which is the one that kvplug runs."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Build a TensorRT engine."""
    from kvplug_export.engine import card_memory, write_engine

    if output and output.suffix not in SUFFIXES:
        raise KvplugError(f"--output is {output}, but must end in {' or '.join(SUFFIXES)}.")
    if alias_caches and not plugins:
        raise KvplugError("--alias-caches does not apply with --no-plugins.")
    # Asked for now, not after an export.
    if plugins:
        register()
    if not is_rtx():
        driver.bindings()

    folder = model_folder(model)
    output = output or folder / ENGINE
    sizes = choose_sizes(
        read_manifest(folder),
        plugins,
        None if is_rtx() else card_memory(folder, plugins),  # TensorRT-RTX builds for no card in particular
        max_batch=max_batch,
        max_tokens=max_tokens,
        max_context=max_context,
        block_size=block_size,
        num_blocks=num_blocks,
    )
    with showing_progress() as progress:
        write_engine(folder, output, sizes, plugins=plugins, alias_caches=alias_caches, progress=progress)

    size = output.stat().st_size
    fields = {"output": str(output), "bytes": size, "builder": product(), "plugins": plugins, **asdict(sizes)}
    lines = [
        f"Built {output} ({size / 1e6:,.1f} MB) with {product()}{'' if plugins else ', without plugins'}.",
        f"It takes steps of up to {sizes.max_tokens} tokens and {sizes.max_batch} sequences, sequences of up to "
        f"{sizes.max_context} tokens, and pools of up to {sizes.num_blocks} blocks of {sizes.block_size}.",
    ]
    print_result(fields, lines, as_json)
