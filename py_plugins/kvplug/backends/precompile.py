"""`kvplug precompile`: work out which CUDA kernels a model or some head sizes can need, and compile them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from kvplug.cuda import driver, tuning
from kvplug.cuda.cubins import precompile_kernel
from kvplug.cuda.device import Device
from kvplug.cuda.plans import kernels_up_to, reachable_kernels, sample
from kvplug.cuda.plans.attention import OPERANDS
from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import FLOAT8, INT64, DType, can_cache
from kvplug.errors import KvplugError
from kvplug.machine import core_count
from kvplug.model.folder import CACHE_CHOICES, MODEL, MODEL_TYPES, onnx_file, read_manifest
from kvplug.ops import DOMAIN, OPS
from kvplug.ops.checks import check_call
from kvplug.ops.fused import WEIGHT_OPS
from kvplug.ops.onnx_schema import tensor_spec
from kvplug.ops.schema import ACTIVATION, Call, Op, TensorSpec
from kvplug.ort.cuda_passes import for_cuda

MANY_TOKENS = 2**20  # enough for every tile
RECURRENT_OPS = ("CausalConv1d", "GatedLinearAttention")


def compile_variants(
    variants: Iterable[Variant],
    architectures: Sequence[int],
    progress: Callable[[str], object],
    calls: Iterable[tuple[Op, Call]] = (),
) -> list[str]:
    """Compile every kernel of the variants and the calls, and the sampling kernel, and return the cache files' names.

    Without architectures, they are compiled for this machine's cards.
    """
    cards = [driver.as_switched(Device(architecture)) for architecture in architectures] or _local_cards()
    devices = [device for card in cards for device in tuning.with_each_store(card)]
    kernels = {kernel for pair in product(variants, devices) for kernel in reachable_kernels(*pair)}
    kernels |= {sample.kernel(card) for card in cards}
    kernels |= {kernel for call, card in product(calls, cards) for kernel in kernels_up_to(*call, card)}
    files = []
    with ThreadPoolExecutor(core_count()) as pool:
        for path in pool.map(precompile_kernel, sorted(kernels, key=str)):
            files.append(path.name)
            progress(f"Compiled {len(files)} of {len(kernels)} kernels")
    return files


def _local_cards() -> list[Device]:
    try:
        return [driver.device_facts(ordinal) for ordinal in range(driver.call("cuDeviceGetCount"))]
    except KvplugError as error:
        raise KvplugError(f"{error} Name the card to compile for, such as --arch sm_90.") from None


def variants_of_model(folder: Path) -> set[Variant]:
    """Return the variants of a model folder's attention ops.

    The manifest serves only where there is no graph: it lacks the sizes of up-projected heads, and a layer that attends
    in float32 among 16-bit ones.
    """
    manifest = read_manifest(folder)
    keys, values = ([state for state in manifest.caches if state.kind == kind] for kind in ("key", "value"))
    if not keys or (folder / MODEL).exists():
        return _variants_of_graph(onnx_file(folder / MODEL))
    return {
        Variant("XQAAttention", MODEL_TYPES[manifest.dtype], key.element_type, key.head_size, value.head_size)
        for key, value in zip(keys, values, strict=False)
    }


def _variants_of_graph(path: Path) -> set[Variant]:
    return {Variant.of(op.name, call) for op, call in _stored_calls(path, OPERANDS)}


def _stored_calls(path: Path, names: Collection[str]) -> list[tuple[Op, Call]]:
    """Return the call of each of a graph's nodes that is one of these ops."""
    try:
        graph = onnx.load(path, load_external_data=False).graph
        specs = {info.name: tensor_spec(info.type) for info in (*graph.input, *graph.output, *graph.value_info)}
        specs |= {tensor.name: _initializer_spec(tensor) for tensor in graph.initializer}
        return [
            (op := OPS[node.op_type], check_call(op, [specs[name] for name in node.input], _attributes(node)))
            for node in graph.node
            if node.domain == DOMAIN and node.op_type in names
        ]
    except (DecodeError, KeyError) as error:
        raise KvplugError(
            f"{path} does not give the sizes of its heads ({error!r}). Use --head-size or --mla."
        ) from None


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _initializer_spec(tensor: onnx.TensorProto) -> TensorSpec:
    return TensorSpec(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims))


def calls_of_model(folder: Path) -> list[tuple[Op, Call]]:
    """Return a large call of each node whose kernels no attention variant names."""
    if not (folder / MODEL).exists():
        return []
    path = onnx_file(folder / MODEL)
    step = {"tokens": MANY_TOKENS, "batch": 1, "num_slots": 1}
    recurrent = [(op, replace(call, sizes={**call.sizes, **step})) for op, call in _stored_calls(path, RECURRENT_OPS)]
    return [*recurrent, *_weight_calls(path)]


def _weight_calls(path: Path) -> list[tuple[Op, Call]]:
    """Return a large call of each node that reads the model's stored weights, on any version of the CUDA provider."""
    ops = {op.name: op for op in WEIGHT_OPS}
    calls = []
    for has_swiglu in (False, True):
        graph = onnx.load_from_string(for_cuda(path, True, has_swiglu) or b"").graph
        infos = {info.name: info for info in (*graph.value_info, *graph.output)}
        stored = {tensor.name: tensor for tensor in graph.initializer}
        for node in (node for node in graph.node if node.op_type in ops):
            activation = tensor_spec(infos[node.output[0]].type).dtype
            calls.append((ops[node.op_type], _large_call(ops[node.op_type], node, activation, stored)))
    return calls


def _large_call(op: Op, node: onnx.NodeProto, activation: DType, stored: Mapping[str, onnx.TensorProto]) -> Call:
    attributes = _attributes(node)
    sizes = {"tokens": MANY_TOKENS, **attributes}
    specs = [
        _initializer_spec(stored[name])
        if name in stored
        else TensorSpec(
            activation if tensor.group is ACTIVATION else INT64, tuple(sizes.get(dim.name, 1) for dim in tensor.dims)
        )
        for name, tensor in zip(node.input, op.inputs, strict=False)
    ]
    return check_call(op, specs, attributes)


def variants_of_sizes(
    head_sizes: list[list[int]], mla_sizes: list[list[int]], dtypes: list[str], caches: list[str]
) -> set[Variant]:
    """Return a variant for each size and pair of types. By default a cache has its activations' type."""
    # Only MLAPrefill takes fp8 queries.
    known = MODEL_TYPES if head_sizes else MODEL_TYPES | {"fp8": FLOAT8}
    variants = set()
    for activation_name in dtypes:
        activation = _named("--dtype", activation_name, known)
        for cache_name in caches or [activation_name]:
            cache = _named("--kv-cache", cache_name, CACHE_CHOICES)
            if not can_cache(activation, cache):
                raise KvplugError(f"--kv-cache is {cache}, but under {activation} it must be that, int8 or fp8.")
            variants |= {Variant("XQAAttention", activation, cache, sizes[0], sizes[-1]) for sizes in head_sizes}
            for nope, rotary, value, latent in mla_sizes:
                variants.add(Variant("MLAPrefill", activation, cache, nope, value, rotary, latent + rotary))
                if activation != FLOAT8:
                    variants.add(Variant("MLADecode", activation, cache, latent + rotary, latent))
    return variants


def _named(option: str, name: str, types: dict[str, DType]) -> DType:
    if name not in types:
        raise KvplugError(f"{option} is '{name}', but must be one of {', '.join(types)}.")
    return types[name]
