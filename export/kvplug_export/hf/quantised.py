"""Finding where a checkpoint declares that it is quantised, and by which method."""

import re
from collections.abc import Iterator
from typing import Any

from kvplug_export.hf.files import CheckpointListing

REMEDY = "Export the unquantised model, with --weights int8 or int4 if it is to be small."
CONFIG_FIELDS = ("quantization_config", "compression_config", "quantization")
SIDE_FILE = re.compile(r".*quant\w*(config|map)\w*\.json")
METHOD_FIELDS = ("quant_method", "quant_algo", "kv_cache_quant_algo")
# The tools that write no method, by where they write.
METHOD_OF_PLACE = {
    "quantization": "MLX",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
    "quantization_map.json": "Quanto",
    "quanto_qmap.json": "Quanto",
}


def is_mxfp4(config: Any) -> bool:
    """Whether the checkpoint is in MXFP4, which transformers widens as it loads."""
    return _method(getattr(config, "quantization_config", None)) == "mxfp4"


def declared_quantisation(config: Any, files: CheckpointListing | None) -> str | None:
    """Return the reason to refuse a quantised checkpoint. `files` is None for a loaded model."""
    declarations = list(_in_config(config))
    if files is not None:
        declarations = [] if is_mxfp4(config) else declarations
        declarations += _in_side_files(files)
    if not declarations:
        return None
    # MLX writes two fields, of which one tells the method.
    method, place = next(((method, place) for method, place in declarations if method), declarations[0])
    how = f" with {method}" if method else ""
    return f"it is quantised{how}, as {place} says. {REMEDY}"


def _in_config(config: Any) -> Iterator[tuple[str | None, str]]:
    for prefix, part in (("", config), ("text_config.", getattr(config, "text_config", None))):
        for field in CONFIG_FIELDS:
            if settings := _fields(part).get(field):
                yield _method(settings) or METHOD_OF_PLACE.get(field), f"{prefix}{field} in config.json"


def _in_side_files(files: CheckpointListing) -> Iterator[tuple[str | None, str]]:
    for file in filter(SIDE_FILE.fullmatch, files.names()):
        content = files.read_json(file)
        settings = content.get("quantization", content)  # ModelOpt nests them
        if _quantises_the_checkpoint(settings):
            yield _method(settings) or METHOD_OF_PLACE.get(file), file


def _quantises_the_checkpoint(settings: Any) -> bool:
    fields = _fields(settings)
    if "reduce_range" in fields:  # ONNX Runtime's settings, for ONNX files that are published beside the weights
        return False
    if "quant_algo" in fields:  # ModelOpt writes null for a model that it left as it was
        return _method(settings) is not None
    return bool(settings)


def _method(settings: Any) -> str | None:
    fields = _fields(settings)
    method = next((fields[field] for field in METHOD_FIELDS if fields.get(field)), None)
    return None if method is None else str(getattr(method, "value", method))  # a loaded model's is an enum


def _fields(settings: Any) -> dict[str, Any]:
    """Return the fields of a part of a configuration, which transformers keeps as a dict or as an object."""
    return settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
