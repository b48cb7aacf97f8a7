"""The attention kernels' variants that a model folder, or the options of `kvplug precompile`, stand for."""

import re
from itertools import product
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from kvplug.cuda.plans.attention import OPERANDS
from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import FLOAT8, DType, can_cache
from kvplug.errors import KvplugError
from kvplug.model.folder import CACHE_CHOICES, MODEL, MODEL_TYPES, onnx_file, read_manifest
from kvplug.ops import DOMAIN, OPS
from kvplug.ops.checks import check_call
from kvplug.ops.onnx_schema import tensor_spec


def variants_of_model(folder: Path) -> set[Variant]:
    """Only the graph has a layer that attends in float32 among 16-bit ones, or the sizes of up-projected heads."""
    manifest = read_manifest(folder)
    keys, values = ([state for state in manifest.caches if state.kind == kind] for kind in ("key", "value"))
    if not keys or (folder / MODEL).exists():
        return _of_graph(onnx_file(folder / MODEL))
    return {
        Variant("XQAAttention", MODEL_TYPES[manifest.dtype], key.element_type, key.head_size, value.head_size)
        for key, value in zip(keys, values, strict=False)
    }


def _of_graph(path: Path) -> set[Variant]:
    try:
        graph = onnx.load(path, load_external_data=False).graph
        specs = {info.name: tensor_spec(info.type) for info in (*graph.input, *graph.output, *graph.value_info)}
        variants = set()
        for node in (node for node in graph.node if node.domain == DOMAIN and node.op_type in OPERANDS):
            attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
            call = check_call(OPS[node.op_type], [specs[name] for name in node.input], attributes)
            variants.add(Variant.of(node.op_type, call))
    except (DecodeError, KeyError) as error:
        raise KvplugError(
            f"{path} does not give the sizes of its heads ({error!r}). Use --head-size or --mla."
        ) from None
    return variants


def variants_of_options(
    head_sizes: list[str], mla_sizes: list[str], dtypes: list[str] | None, caches: list[str] | None
) -> set[Variant]:
    # Only MLAPrefill takes fp8 queries.
    known = MODEL_TYPES if head_sizes else MODEL_TYPES | {"fp8": FLOAT8}
    types, variants = _types(dtypes or ["float16", "bfloat16"], known, caches), set()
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
        for cache in (_named("--kv-cache", cache, CACHE_CHOICES) for cache in caches or [name]):
            if not can_cache(activation, cache):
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
