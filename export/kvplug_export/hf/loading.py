"""Getting a transformers model whose weights are lazy: from a checkpoint, or as a copy of a loaded one."""

import codecs
from collections.abc import Mapping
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

from kvplug.errors import KvplugError, first_line
from kvplug.model.folder import is_model_folder
from kvplug_export.hf.checkpoint import LazyTensor
from kvplug_export.hf.quiet import quiet
from kvplug_export.hf.streaming.lazy_weight import as_weight
from kvplug_export.hf.streaming.mosaic import Computed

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
    try:
        return _on_meta_device(config, trusted)
    except ImportError:
        # A tower for images or sound may need a library, such as timm, that the language model does not.
        text = config.get_text_config()
        if text is config or type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise
        return _on_meta_device(text, trusted)


def _on_meta_device(config: Any, trusted: bool) -> Any:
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


def loaded_tensors(loaded: Any) -> dict[str, LazyTensor]:
    """Return the parameters of a loaded model, which are read from wherever it has them."""
    if any(weight.is_meta for weight in loaded.parameters()):
        raise KvplugError("Some of the model's weights are offloaded or were never loaded. Export its folder.")
    return {name: Computed(weight.detach, weight.shape, weight.dtype) for name, weight in loaded.named_parameters()}


def copy_model(loaded: Any, tensors: Mapping[str, LazyTensor], dtype: str) -> Any:
    """Return a model on the CPU, in `dtype` and with eager attention. The user's own model is not changed."""
    # Given these beforehand, the copy makes no others on the way.
    copies: dict[int, Any] = {
        id(weight): torch.nn.Parameter(as_weight(tensors[name], getattr(torch, dtype)), requires_grad=False)
        for name, weight in loaded.named_parameters()
    }
    for buffer in loaded.buffers():
        wide = torch.float32 if buffer.is_floating_point() else buffer.dtype
        copies[id(buffer)] = buffer.detach().to("cpu", wide, copy=True)
    try:
        model = deepcopy(loaded, copies).eval()
    except Exception as error:  # it can hold anything
        raise KvplugError(f"The model cannot be copied: {first_line(error)}") from error
    model.config._attn_implementation = model.config._experts_implementation = "eager"
    return model


def read_model(name: str, skeleton: Any, tensors: Mapping[str, LazyTensor], dtype: str) -> Any:
    """Have transformers load a checkpoint's tensors into a model like `skeleton`. No matrix is read."""
    weights = {key: as_weight(tensor, torch.float32) for key, tensor in tensors.items()}
    try:
        with quiet():
            # Eager attention is the definition: the faster ones leave out what they cannot do, such as a softcap.
            model, report = type(skeleton).from_pretrained(
                None,
                config=skeleton.config,
                state_dict=weights,
                dtype=dtype,
                attn_implementation="eager",
                experts_implementation="eager",
                output_loading_info=True,
            )
    except Exception as error:
        raise KvplugError(f"The weights of {name} cannot be loaded: {first_line(error)}") from error
    # transformers would make these up, and the self-check could not tell.
    if missing := report["missing_keys"]:
        raise KvplugError(f"The weights of {name} cannot be loaded: transformers finds no {min(missing)} in them.")
    return model.eval().requires_grad_(False)
