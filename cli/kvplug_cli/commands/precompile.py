import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Annotated

import onnx
import typer
from google.protobuf.message import DecodeError

from kvplug.cuda import driver, tuning
from kvplug.cuda.cubins import kernel_folder, precompile_kernel
from kvplug.cuda.device import Device
from kvplug.cuda.plans import reachable_kernels
from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import FLOAT8, FLOAT32, INT8, DType
from kvplug.errors import KvplugError
from kvplug.folder import CACHE_TYPES, MODEL, MODEL_TYPES, onnx_file, read_manifest
from kvplug.ops import DOMAIN, OPS
from kvplug.ops.checks import check_call
from kvplug.ops.onnx_schema import tensor_spec
from kvplug_cli.bench.machine import core_count
from kvplug_cli.options import JsonFlag
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_json, printable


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
    # Only MLAPrefill takes fp8 queries.
    known = MODEL_TYPES if head_size else MODEL_TYPES | {"fp8": FLOAT8}
    types = _types(dtype or ["float16", "bfloat16"], known, kv_cache)
    variants = _of_model(model) if model else _of_options(head_size or [], mla or [], types)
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


def _of_model(folder: Path) -> set[Variant]:
    manifest = read_manifest(folder)
    if manifest.is_latent:
        return _of_latent_graph(onnx_file(folder / MODEL))
    activation, caches = MODEL_TYPES[manifest.dtype], {cache.name: cache for cache in manifest.caches}
    pairs = [(key, caches.get(name.replace("key", "value"), key)) for name, key in caches.items() if "key" in name]
    return {
        Variant("XQAAttention", activation, CACHE_TYPES[key.dtype], key.head_size, value.head_size)
        for key, value in pairs
    }


def _of_latent_graph(path: Path) -> set[Variant]:
    """The sizes of the up-projected heads are not in the manifest."""
    try:
        graph = onnx.load(path, load_external_data=False).graph
        specs = {info.name: tensor_spec(info.type) for info in (*graph.input, *graph.output, *graph.value_info)}
        variants = set()
        for node in (node for node in graph.node if node.domain == DOMAIN and node.op_type.startswith("MLA")):
            attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
            call = check_call(OPS[node.op_type], [specs[name] for name in node.input], attributes)
            variants.add(Variant.of(node.op_type, call))
    except (DecodeError, KeyError) as error:
        raise KvplugError(f"{path} does not give the sizes of its heads ({error!r}). Use --mla.") from None
    return variants


def _of_options(head_sizes: list[str], mla_sizes: list[str], types: set[tuple[DType, DType]]) -> set[Variant]:
    variants = set()
    for text, pair in product(head_sizes, types):
        sizes = _sizes("--head-size", text, (1, 2), "128 or 192/128")
        variants.add(Variant("XQAAttention", *pair, sizes[0], sizes[-1]))
    for text, pair in product(mla_sizes, types):
        nope, rotary, value, latent = _sizes("--mla", text, (4,), "128/64/128/512")
        variants.add(Variant("MLAPrefill", *pair, nope, value, rotary, latent + rotary))
        if pair[0] != FLOAT8:
            variants.add(Variant("MLADecode", *pair, latent + rotary, latent))
    return variants


def _types(dtypes: list[str], known: dict[str, DType], caches: list[str] | None) -> set[tuple[DType, DType]]:
    pairs = set()
    for name in dtypes:
        activation = _named("--dtype", name, known)
        for cache in (_named("--kv-cache", cache, CACHE_TYPES | {"fp8": FLOAT8}) for cache in caches or [name]):
            if activation not in (cache, FLOAT32) and cache not in (INT8, FLOAT8):
                raise KvplugError(f"--kv-cache is {cache}, but under {activation} it must be that, int8 or fp8.")
            pairs.add((activation, cache))
    return pairs


def _named(option: str, name: str, types: dict[str, DType]) -> DType:
    if name not in types:
        raise KvplugError(f"{option} is '{name}', but must be one of {', '.join(types)}.")
    return types[name]


def _sizes(option: str, text: str, counts: tuple[int, ...], example: str) -> list[int]:
    sizes = [*map(int, text.split("/"))] if re.fullmatch(r"[0-9]{1,4}(/[0-9]{1,4})*", text) else []
    if len(sizes) not in counts or not all(1 <= size <= 1024 for size in sizes):
        raise KvplugError(f"{option} is '{text}', but must be such as {example}, from 1 to 1024.")
    return sizes


def _architecture(name: str) -> int:
    if not (match := re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", name)):
        raise KvplugError(f"--arch is '{name}', but must be such as sm_90.")
    return int(match[1] + match[2])


def _cards() -> list[Device]:
    try:
        return [driver.device_facts(ordinal) for ordinal in range(driver.call("cuDeviceGetCount"))]
    except KvplugError as error:
        raise KvplugError(f"{error} Name the card to compile for, such as --arch sm_90.") from None
