import re
from pathlib import Path
from typing import Annotated

import typer

from kvplug.backends.precompile import calls_of_model, compile_variants, variants_of_model, variants_of_sizes
from kvplug.cuda.cubins import kernel_folder
from kvplug.errors import KvplugError
from kvplug_cli.options import JsonFlag
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_result


def precompile(
    model: Annotated[Path | None, typer.Argument(help="A model folder. Or give --head-size or --mla.")] = None,
    head_size: Annotated[list[str] | None, typer.Option(help="SIZE, or KEY_SIZE/VALUE_SIZE. Repeatable.")] = None,
    mla: Annotated[list[str] | None, typer.Option(help="NOPE/ROTARY/VALUE/LATENT sizes. Repeatable.")] = None,
    dtype: Annotated[list[str] | None, typer.Option(help="Repeatable. Default: float16 and bfloat16.")] = None,
    kv_cache: Annotated[list[str] | None, typer.Option(help="Repeatable. Default: that of --dtype.")] = None,
    arch: Annotated[list[str] | None, typer.Option(help="Such as sm_90. Repeatable. Default: the cards here.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compile CUDA kernels into the cache, for any batch and length. It needs no GPU."""
    if bool(model) == bool(head_size or mla) or (model and (dtype or kv_cache)):
        raise KvplugError("Give either a model folder, or --head-size or --mla with any --dtype and --kv-cache.")
    if model:
        variants = variants_of_model(model)
    else:
        head_sizes = [_parse_sizes("--head-size", text, (1, 2), "128 or 192/128") for text in head_size or []]
        mla_sizes = [_parse_sizes("--mla", text, (4,), "128/64/128/512") for text in mla or []]
        variants = variants_of_sizes(head_sizes, mla_sizes, dtype or ["float16", "bfloat16"], kv_cache or [])
    with showing_progress() as progress:
        architectures = [_parse_architecture(name) for name in arch or []]
        files = compile_variants(variants, architectures, progress, calls_of_model(model) if model else ())
    fields = {"folder": str(kernel_folder()), "files": files}
    print_result(fields, [f"{len(files)} kernels are ready in {kernel_folder()}"], as_json)


def _parse_architecture(name: str) -> int:
    if not (match := re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", name)):
        raise KvplugError(f"--arch is '{name}', but must be such as sm_90.")
    return int(match[1] + match[2])


def _parse_sizes(option: str, text: str, counts: tuple[int, ...], example: str) -> list[int]:
    sizes = [int(size) for size in text.split("/")] if re.fullmatch(r"[0-9]{1,4}(/[0-9]{1,4})*", text) else []
    if len(sizes) not in counts or not all(1 <= size <= 1024 for size in sizes):
        raise KvplugError(f"{option} is '{text}', but must be such as {example}, from 1 to 1024.")
    return sizes
