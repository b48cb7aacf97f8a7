"""Finding where a checkpoint declares that it is quantised, and the scheme that reads it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvplug_export.hf.checkpoint.lazy import RefusalError
from kvplug_export.hf.checkpoint.schemes.awq import Awq
from kvplug_export.hf.checkpoint.schemes.compressed_tensors import CompressedTensors
from kvplug_export.hf.checkpoint.schemes.fp8 import Fp8, ModelOpt
from kvplug_export.hf.checkpoint.schemes.gptq import Gptq
from kvplug_export.hf.checkpoint.schemes.mxfp4 import Mxfp4
from kvplug_export.hf.checkpoint.schemes.scheme import REMEDY, Scheme, setting
from kvplug_export.hf.files import CheckpointListing
from kvplug_export.io.checkpoint_files import Fields

SCHEMES: dict[str, type[Scheme]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}
CONFIG_FIELDS = ("quantization_config", "compression_config", "quantization")
SIDE_FILE = re.compile(r".*quant\w*(config|map)\w*\.json")
# The tools that write no method, by where they write.
METHOD_OF_PLACE = {
    "quantization": "MLX",
    "compression_config": "compressed-tensors",
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_map.json": "Quanto",
    "quanto_qmap.json": "Quanto",
}
# Settings on which two declarations must agree, since the tensors may not show which is right.
DECISIVE = ("bits", "group_size", "checkpoint_format", "format", "version", "quant_algo")


class Declaration(NamedTuple):
    place: str
    method: str | None
    settings: Fields

    def __str__(self) -> str:
        how = f" with {self.method}" if self.method else ""
        return f"it is quantised{how}, as {self.place} says"


def take_scheme(config: Any, files: CheckpointListing) -> Scheme | None:
    """Return the reader of a quantised checkpoint, and remove from `config` all that declares it."""
    declarations = [*in_config(config), *_in_side_files(files)]
    if not declarations:
        return None
    first = next((declaration for declaration in declarations if declaration.method), declarations[0])
    if first.method not in SCHEMES:
        raise RefusalError(f"{first}, and kvplug reads {', '.join(SCHEMES)}. {REMEDY}")
    settings = first.settings
    for other in declarations:
        _check_agreement(first, other)
        settings = other.settings | {name: value for name, value in settings.items() if value is not None}
    for part in (config, getattr(config, "text_config", None)):
        for field in CONFIG_FIELDS:
            _fields(part).pop(field, None)
    return SCHEMES[first.method](settings)


def in_config(config: Any) -> Iterator[Declaration]:
    for prefix, part in (("", config), ("text_config.", getattr(config, "text_config", None))):
        for field in CONFIG_FIELDS:
            if settings := _fields(part).get(field):
                yield _declaration(f"{prefix}{field} in config.json", _fields(settings), METHOD_OF_PLACE.get(field))


def _in_side_files(files: CheckpointListing) -> Iterator[Declaration]:
    for file in filter(SIDE_FILE.fullmatch, files.names()):
        content = files.read_json(file)
        settings = _fields(content.get("quantization", content))  # ModelOpt nests them
        if _quantises_the_checkpoint(settings):
            yield _declaration(file, settings, METHOD_OF_PLACE.get(file))


def _quantises_the_checkpoint(settings: Fields) -> bool:
    if "reduce_range" in settings:  # ONNX Runtime's settings, for ONNX files that are published beside the weights
        return False
    if "quant_algo" in settings:  # ModelOpt writes null for a model that it left as it was
        return bool(settings["quant_algo"] or settings.get("kv_cache_quant_algo"))
    return bool(settings)


def _declaration(place: str, settings: Fields, usual_method: str | None) -> Declaration:
    method = setting(settings, ("quant_method",))
    if method is None:
        return Declaration(place, "modelopt" if "quant_algo" in settings else usual_method, settings)
    return Declaration(place, str(getattr(method, "value", method)).lower(), settings)  # a loaded model's is an enum


def _check_agreement(first: Declaration, other: Declaration) -> None:
    pairs = {name: (first.settings.get(name), other.settings.get(name)) for name in DECISIVE}
    for name, (one, another) in ({"method": (first.method, other.method)} | pairs).items():
        if None not in (one, another) and str(one).lower() != str(another).lower():
            raise RefusalError(
                f"its quantisation's {name} is {one} in {first.place}, but {another} in {other.place}. "
                "Correct or remove the one that is wrong."
            )


def _fields(settings: Any) -> Fields:
    """Return the fields of a part of a configuration, which transformers keeps as a dict or as an object."""
    return settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
