"""Replacing the stored parts of quantised weights by the tensors that they stand for."""

import re
from collections import defaultdict
from typing import Any

from kvplug_export.hf.checkpoint.checks import is_unneeded, type_name
from kvplug_export.hf.checkpoint.lazy import RefusalError, Tensors
from kvplug_export.hf.checkpoint.names import ModelNames
from kvplug_export.hf.checkpoint.schemes.scheme import REMEDY, Parts, Scheme

# They say how another runtime rounds activations and the KV cache. An export does not round them.
ACTIVATION_PARAMETER = re.compile(r"\.((input|output|activation|q|k|v|kv|prob)_(scale|zero_point)|[kv]_bias)$")


def unpack_weights(stored: Tensors, scheme: Scheme, names: ModelNames, config: Any) -> tuple[Tensors, Tensors]:
    """Return the plain model's tensors, and the biases of its quantised layers that the model has no place for."""
    modules: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in sorted(stored.items()):
        module, dot, _ = name.rpartition(".")
        is_of_another_part = is_unneeded(name, config) and not names.has(f"{module}.weight")
        if names.has(name) or not (is_of_another_part or ACTIVATION_PARAMETER.search(name)):
            modules[module + dot][name] = tensor
    tensors: Tensors = {}
    spare_biases: Tensors = {}
    for prefix, rest in modules.items():
        try:
            unpacked = scheme.unpack(Parts(rest, prefix, names))
        except re.error as error:
            raise RefusalError(f"its quantisation settings have a faulty pattern, {error.pattern!r}.") from error
        bias = f"{prefix}bias"
        if unpacked and bias in rest and not names.has(bias):
            spare_biases[bias] = rest.pop(bias)
        _refuse_leftovers(rest, unpacked, names)
        tensors |= rest | unpacked
    return tensors, spare_biases


def check_numbers(tensors: Tensors, spare_biases: Tensors) -> None:
    """Refuse what the downloaded scales, zero points and groups show."""
    for tensor in tensors.values():
        _ = tensor.layout
    # AutoGPTQ gave every layer a bias, of zeros if it had none.
    for name, bias in spare_biases.items():
        if bias.read().any():
            raise RefusalError(f"the model that config.json describes would ignore {name}. Correct config.json.")


def _refuse_leftovers(rest: Tensors, unpacked: Tensors, names: ModelNames) -> None:
    """Refuse a part of a quantised weight that the scheme did not take, such as a scale for its inputs."""
    for name, tensor in rest.items():
        if name in unpacked or (unpacked and not names.has(name)):
            raise RefusalError(f"its quantised weights come with {name}, which kvplug does not apply. {REMEDY}")
        if tensor.dtype.itemsize == 1 and len(tensor.shape) > 2:
            kind = type_name(tensor.dtype)
            raise RefusalError(f"{name} is a stack of experts in {kind}, which its scheme does not cover. {REMEDY}")
