"""Getting a transformers model and its tokenizer: from a folder, from the hub, or as a copy of a loaded one."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.quantization_config import Mxfp4Config

from kvplug.errors import KvplugError
from kvplug.folder import TOKENIZER, is_model_folder

TOKENIZER_FILES = (TOKENIZER, "tokenizer_config.json", "tokenizer.model", "vocab.json")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def load_config(name: str) -> Any:
    if Path(name).is_file():
        raise KvplugError(f"{name} is a file, but a transformers model is a folder or a Hugging Face id.")
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        if is_model_folder(Path(name)):
            raise KvplugError(f"{name} is already an export. If you meant the Hugging Face id, rename that folder.")
        raise KvplugError(f"{name} is not a transformers model: it has no config.json.")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        found = Path(name).is_dir() or not isinstance(error, OSError)
        what = "cannot be loaded" if found else "is not a folder, and cannot be had from the Hugging Face hub"
        raise KvplugError(f"{name} {what}: {first_line(error)}") from error


def load_tokenizer(name: str) -> Any:
    if Path(name).is_dir() and not any(Path(name, file).exists() for file in TOKENIZER_FILES):
        return None
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise KvplugError(f"The tokenizer of {name} cannot be loaded: {first_line(error)}") from error


def has_a_source(model: Any) -> bool:
    """Whether it came from a folder that is still there, or from the hub."""
    name = model.name_or_path
    if not name or Path(name).is_dir():
        return bool(name)
    try:
        return isinstance(try_to_load_from_cache(name, "config.json"), str)
    except ValueError:  # neither a folder nor an id
        return False


def copy_model(loaded: Any, dtype: str) -> Any:
    """The user's own model stays as it is: on its device, in its type and in its mode."""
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


def read_model(name: str, dtype: str, is_mxfp4: bool) -> Any:
    # gpt-oss is published in no other form.
    widened = {"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
    try:
        # Eager attention is the definition: the faster ones leave out what they cannot do, such as a softcap.
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
            **widened,
        )
    except Exception as error:
        raise KvplugError(f"The weights of {name} cannot be loaded: {first_line(error)}") from error
    model, report = loaded
    if missing := report["missing_keys"]:
        raise KvplugError(f"{name} lacks {len(missing)} of its weights, such as {min(missing)}.")
    return model.eval()
