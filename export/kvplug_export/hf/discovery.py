"""Running a model once, with or without its weights, to see whether all of its attention can be replaced."""

import inspect
from typing import Any

import torch

from kvplug.errors import KvplugError, first_line
from kvplug_export.hf.architecture import layer_configs
from kvplug_export.hf.quiet import quiet
from kvplug_export.hf.rope import ADAPTIVE_ROPE
from kvplug_export.hf.substitution import LayerDiscovery, handled_by

NO_INTERFACE = "it has no attention that goes through transformers' AttentionInterface, so none can be replaced."


@torch.no_grad()
def discover_layers(model: Any, check_config: bool = True) -> LayerDiscovery:
    """Find the model's attention and experts by running it on two tokens. Refuse a layer that cannot be replaced."""
    found = LayerDiscovery()
    try:
        with handled_by(model, found):
            model(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False)
    except Exception:
        # Attention that bypasses the interface can fail here, for want of the mask that is no longer made.
        if found.layers or _imports_attention_interface(model):
            raise
        raise KvplugError(NO_INTERFACE) from None
    if not found.layers:
        raise KvplugError(NO_INTERFACE)
    if check_config:
        _check_config(model, found)
    return found


def _check_config(model: Any, found: LayerDiscovery) -> None:
    """Refuse a model whose calls of attention are not all that its configuration describes."""
    config = model.config.get_text_config()
    if len(found.layers) != config.num_hidden_layers:
        raise KvplugError(
            f"its {config.num_hidden_layers} layers call attention {len(found.layers)} times, and not once each."
        )
    # The export makes no masks, so it would lose a window that attention is not told of.
    window = _declared_window(config)
    if window and not any("window" in layer.attributes for layer in found.layers):
        raise KvplugError(f"it has a sliding window of {window} tokens, but does not pass that to attention.")


def discovery_obstacle(skeleton: Any, is_explained: bool) -> str | None:
    """Discover the layers of a model on the meta device, and return the reason to refuse it, if there is one.

    If its configuration has already given a reason (`is_explained`), what may only follow from that is left out.
    """
    for module in skeleton.modules():
        if getattr(module, "rope_type", None) in ADAPTIVE_ROPE:  # these read the positions' values
            module.rope_type = "default"
    with quiet(), torch.device("meta"):
        try:
            discover_layers(skeleton, check_config=not is_explained)
        except KvplugError as error:
            return str(error)
        except Exception as error:  # the model's own code runs here, and can raise anything
            if not (is_explained or _needs_values(error)):
                return f"its code fails when it is run on tokens alone, with no attention mask: {first_line(error)}"
    return None


def _imports_attention_interface(model: Any) -> bool:
    """Whether the code of any of the model's parts can reach the interface."""
    modules = {inspect.getmodule(type(part)) for child in model.children() for part in child.modules()}
    return any(hasattr(module, "ALL_ATTENTION_FUNCTIONS") for module in modules)


def _declared_window(config: Any) -> int:
    """Return the sliding window that takes effect within the context, or 0."""
    # A field that the configuration's class does not declare is one that the model does not read.
    if not hasattr(type(config), "sliding_window"):
        return 0
    kinds = getattr(config, "layer_types", None)
    if kinds and "sliding_attention" not in kinds:
        return 0
    window: int = max(layer.sliding_window or 0 for layer in layer_configs(config))
    return window if window < config.max_position_embeddings else 0


def _needs_values(error: Exception) -> bool:
    """Whether the meta device may be the cause. Such a model is judged once its weights are there."""
    return isinstance(error, RuntimeError) or "meta" in str(error).lower()
