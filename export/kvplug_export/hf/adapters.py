"""Refusing LoRA and other PEFT adapters, which an export does not merge."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from kvplug.errors import KvplugError
from kvplug_export.hf.files import CheckpointListing

# PEFT's, MLX's, and the names that other trainers give theirs.
ADAPTER_FILE = re.compile(
    r"adapter_config\.json|adapter_model\b.*|(.*[-_.])?(lora|adapters?)([-_.].*)?\.(safetensors|npz)", re.IGNORECASE
)
ADAPTER_TENSOR = re.compile(r"\.lora_(embedding_)?[ab]\b", re.IGNORECASE)
REMEDY = "Adapters are not applied. Merge it into its base model with peft's merge_and_unload(), and export the result."


def refuse_adapter_files(files: CheckpointListing) -> None:
    """Refuse an adapter, alone or beside a base model. transformers would apply it only if peft is installed."""
    found = ", ".join(filter(ADAPTER_FILE.fullmatch, files.names()))
    if not found:
        return
    message = f"{files.name} cannot be exported: it has an adapter ({found}). {REMEDY}"
    if files.has("config.json"):
        message += " To export the base model without it, move those files away."
    raise KvplugError(message)


def refuse_adapter_tensors(name: str, tensors: Iterable[str]) -> None:
    if found := next(filter(ADAPTER_TENSOR.search, tensors), None):
        raise KvplugError(f"{name} cannot be exported: it has a LoRA adapter ({found}). {REMEDY}")


def refuse_loaded_adapters(model: Any) -> None:
    """Refuse a PeftModel, or a model that adapters were put into."""
    if adapters := getattr(model, "peft_config", None):
        raise KvplugError(f"The model cannot be exported: it has an adapter ({', '.join(adapters)}). {REMEDY}")
    if isinstance(model, torch.nn.Module):
        refuse_adapter_tensors("The model", (name for name, _ in model.named_parameters()))
