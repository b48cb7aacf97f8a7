"""Getting a transformers model and its tokenizer: from a folder, from the hub, or as a copy of a loaded one."""

import codecs
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import meta_device_safe_creation_ops
from transformers.utils.quantization_config import Mxfp4Config

from kvplug.errors import KvplugError, first_line
from kvplug.model.folder import is_model_folder
from kvplug_export.hf.quiet import quiet

NEEDS_TRUST = (
    "comes with Python code of its own, which is not run unless you ask. "
    "If you trust it, export it with --trust-remote-code (trust_remote_code=True)."
)


def load_config(name: str, trusted: bool) -> Any:
    if Path(name).is_file():
        raise KvplugError(f"{name} is a file, but a transformers model is a folder or a Hugging Face id.")
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        if is_model_folder(Path(name)):
            raise KvplugError(f"{name} is already an export. If you meant the Hugging Face id, rename that folder.")
        raise KvplugError(f"{name} is not a transformers model: it has no config.json.")
    if Path(name).is_dir() and Path(name, "config.json").read_bytes().startswith(codecs.BOM_UTF8):
        raise KvplugError(f"config.json of {name} has a byte order mark, which transformers cannot read. Remove it.")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=trusted)
    except Exception as error:
        if wants_trust(error):
            raise KvplugError(f"{name} {NEEDS_TRUST}") from error
        found = Path(name).is_dir() or not isinstance(error, OSError)
        what = "cannot be loaded" if found else "is not a folder, and cannot be had from the Hugging Face hub"
        raise KvplugError(f"{name} {what}: {summary(error)}") from error


def load_architecture(name: str, config: Any, trusted: bool) -> Any:
    """Return the class that `read_model` would make, or None if this is no language model."""
    own = (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")
    if own and trusted:
        try:
            return get_class_from_dynamic_module(own, name)
        except Exception as error:
            raise KvplugError(f"The code of {name} cannot be loaded: {first_line(error)}") from error
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if own:
        raise KvplugError(f"{name} {NEEDS_TRUST}")
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        raise KvplugError(
            f"{name} (model type {config.model_type}) cannot be exported by name: transformers has it only as a model "
            "of images and text. Load it with AutoModelForImageTextToText, and pass that to kvplug_export.export."
        )
    return None


def build_skeleton(config: Any, trusted: bool) -> Any:
    """Build the model that `read_model` would load, on the meta device, where it takes no memory."""
    with quiet(), torch.device("meta"), meta_device_safe_creation_ops():
        model = AutoModelForCausalLM.from_config(
            deepcopy(config),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=trusted,
        )
    return model.eval()


def summary(error: Exception) -> str:
    """Return the first line of one of transformers' errors, with the second if the first only leads up to it."""
    lines = str(error).strip().splitlines()
    if len(lines) > 1 and lines[0].endswith(":"):
        return f"{lines[0]} {lines[1].strip()}"
    return first_line(error)


def wants_trust(error: Exception) -> bool:
    return "trust_remote_code=True" in str(error)


def copy_model(loaded: Any, dtype: str) -> Any:
    """Return a copy on the CPU, in `dtype` and with eager attention. The user's own model is not changed."""
    if any(weight.is_meta for weight in loaded.parameters()):
        raise KvplugError("Some of the model's weights are offloaded or were never loaded. Export its folder.")
    # Given the converted weights beforehand, the copy makes no others on the way.
    converted = {
        id(weight): torch.nn.Parameter(weight.detach().to("cpu", getattr(torch, dtype), copy=True), requires_grad=False)
        for weight in loaded.parameters()
        if weight.is_floating_point()
    }
    try:
        model = deepcopy(loaded, converted).cpu().eval()
    except Exception as error:  # it can hold anything
        raise KvplugError(f"The model cannot be copied: {first_line(error)}") from error
    for buffer in (buffer for buffer in model.buffers() if buffer.is_floating_point()):
        buffer.data = buffer.float()
    model.config._attn_implementation = model.config._experts_implementation = "eager"
    return model


def read_model(name: str, dtype: str, is_mxfp4: bool, trusted: bool) -> tuple[Any, dict[str, Any]]:
    """Return the model, and transformers' report of its missing and unexpected tensors."""
    # gpt-oss is published in no other form.
    widened = {"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
    try:
        # Eager attention is the definition: the faster ones leave out what they cannot do, such as a softcap.
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=trusted,
            weights_only=True,
            output_loading_info=True,
            **widened,
        )
    except Exception as error:
        raise KvplugError(f"The weights of {name} cannot be loaded: {first_line(error)}") from error
    model, report = loaded
    return model.eval(), report
