import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Annotated

import typer

from kvplug.cuda import driver, tuning
from kvplug.cuda.cubins import kernel_folder, precompile_kernel
from kvplug.cuda.device import Device
from kvplug.cuda.plans import reachable_kernels
from kvplug.errors import KvplugError
from kvplug.machine import core_count
from kvplug_cli.options import JsonFlag
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_json, printable
from kvplug_cli.variants import variants_of_model, variants_of_options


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
    if (model is None) == (not (head_size or mla)) or (model and (dtype or kv_cache)):
        raise KvplugError("Give either a model folder, or --head-size or --mla with any --dtype and --kv-cache.")
    variants = variants_of_model(model) if model else variants_of_options(head_size or [], mla or [], dtype, kv_cache)
    devices = [driver.as_switched(Device(_architecture(name))) for name in arch] if arch else _cards()
    devices = [tuned for device in devices for tuned in tuning.with_each_store(device)]
    kernels = sorted({k for variant, d in product(variants, devices) for k in reachable_kernels(variant, d)}, key=str)
    files = []
    with showing_progress() as progress, ThreadPoolExecutor(core_count()) as pool:
        for path in pool.map(precompile_kernel, kernels):
            files.append(path.name)
            progress(f"Compiled {len(files)} of {len(kernels)} kernels")
    if as_json:
        print_json({"folder": str(kernel_folder()), "files": files})
    else:
        print(printable(f"{len(files)} kernels are ready in {kernel_folder()}"))


def _architecture(name: str) -> int:
    if not (match := re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", name)):
        raise KvplugError(f"--arch is '{name}', but must be such as sm_90.")
    return int(match[1] + match[2])


def _cards() -> list[Device]:
    try:
        return [driver.device_facts(ordinal) for ordinal in range(driver.call("cuDeviceGetCount"))]
    except KvplugError as error:
        raise KvplugError(f"{error} Name the card to compile for, such as --arch sm_90.") from None
