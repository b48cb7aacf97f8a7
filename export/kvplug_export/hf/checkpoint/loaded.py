"""A model that the caller has loaded, as a plain one."""

from copy import deepcopy
from typing import Any

import torch

from kvplug.errors import first_line
from kvplug_export.hf.checkpoint.adapter import refuse_adapter_tensors
from kvplug_export.hf.checkpoint.adapter_settings import REMEDY
from kvplug_export.hf.checkpoint.declarations import in_config
from kvplug_export.hf.checkpoint.lazy import RefusalError, refusing


def plain_model(model: Any) -> Any:
    """Return the model, or if it has peft's adapters a copy with the active ones merged. The model is not changed."""
    with refusing("The model"):
        if declaration := next(in_config(getattr(model, "config", None)), None):
            raise RefusalError(f"{declaration}. Export its folder or its id, which keeps the quantised weights.")
        if getattr(model, "peft_config", None):
            model = _merged(model)
        if isinstance(model, torch.nn.Module):
            refuse_adapter_tensors(name for name, _ in model.named_parameters())
    return model


def _merged(model: Any) -> Any:
    """Return a copy that shares the weights that no adapter changes."""
    for name, settings in model.peft_config.items():
        if (kind := getattr(settings.peft_type, "value", settings.peft_type)) != "LORA":
            raise RefusalError(f"its adapter {name} is of the type {kind}, and only LORA is merged. {REMEDY}")
    if any(getattr(module, "disable_adapters", False) is True for module in model.modules()):
        raise RefusalError("its adapter is disabled. Enable it, or export what unload() returns.")
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    # peft's layers keep their arguments, among which may be tensors that cannot be copied.
    shared = [*base.parameters(), *(layer.kwargs for layer in base.modules() if hasattr(layer, "lora_A"))]
    try:
        copy = deepcopy(base, {id(part): part for part in shared})
        _merge_layers(copy)
    except Exception as error:  # peft raises several kinds for what it cannot merge
        raise RefusalError(f"peft cannot merge its adapter: {first_line(error)}") from error
    vars(copy).pop("peft_config", None)
    copy._hf_peft_config_loaded = False
    head = copy.get_output_embeddings()
    if head is not None and head.weight is not copy.get_input_embeddings().weight:
        copy.config.tie_word_embeddings = copy.config.get_text_config().tie_word_embeddings = False
    return copy


def _merge_layers(parent: torch.nn.Module) -> None:
    """Replace each of peft's layers by a plain one. It merges in place, so the layer first gets weights of its own."""
    layer: Any
    for name, layer in list(parent.named_children()):
        if hasattr(layer, "unload_and_optionally_merge_module"):
            _copy_weights(layer)
            layer = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        elif hasattr(layer, "base_layer"):
            _copy_weights(layer)
            layer.merge()
            layer = layer.get_base_layer()
        setattr(parent, name, layer)
        _merge_layers(layer)


def _copy_weights(layer: torch.nn.Module) -> None:
    """In float32, so that the update is not rounded. A tied weight is untied, as its update is for one use of it."""
    for module in layer.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            copy = weight.detach().to("cpu", torch.float32, copy=True)
            module.register_parameter(name, torch.nn.Parameter(copy, requires_grad=False))
