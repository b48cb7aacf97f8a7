"""Running a model once, with or without its weights, to see whether all that mixes its tokens can be replaced."""

from typing import Any

import torch
import transformers.modeling_utils

from kvplug.errors import KvplugError, first_line
from kvplug_export.hf.architecture import context_length, layer_configs
from kvplug_export.hf.handlers import LayerDiscovery
from kvplug_export.hf.layer_progress import on_each_layer
from kvplug_export.hf.mixing import MixingWatch
from kvplug_export.hf.quiet import quiet
from kvplug_export.hf.recurrent import Recurrence
from kvplug_export.hf.rope import unadapted_rope
from kvplug_export.hf.substitution import handled_by, modelling_files

NO_INTERFACE = "it has no attention that goes through transformers' AttentionInterface, so none can be replaced."
WINDOWED_LAYERS = ("sliding_attention", "hybrid_sliding")


@torch.no_grad()
def discover_layers(model: Any, check_config: bool = True) -> LayerDiscovery:
    """Find the model's attention, recurrences and experts by running it. Refuse a layer that cannot be replaced."""
    watch = MixingWatch(model)
    found = LayerDiscovery(watch.require_unmixed)
    zeros = torch.zeros(1, watch.tokens, dtype=torch.int64)
    try:
        with handled_by(model, found), on_each_layer(model, found.enter_layer), unadapted_rope(model), watch:
            output = model(input_ids=zeros, position_ids=zeros.clone(), use_cache=False)
    except Exception:
        # Attention that bypasses the interface can fail here, for want of the mask that is no longer made.
        if found.layers or _imports_attention_interface(model):
            raise
        raise KvplugError(NO_INTERFACE) from None
    if not found.layers:
        raise KvplugError(NO_INTERFACE)
    watch.require_unmixed(output.logits)
    if check_config:
        _check_windows(model.config.get_text_config(), found)
    return found


def _check_windows(config: Any, found: LayerDiscovery) -> None:
    """The export makes no masks, so it would lose a window that attention is not told of."""
    window = _declared_window(config)
    kinds = dict(enumerate(getattr(config, "layer_types", None) or []))
    told = [
        "window" in layer.attributes
        for layer, index in zip(found.layers, found.model_layers, strict=True)
        if not isinstance(layer, Recurrence) and (not kinds or kinds.get(index) in WINDOWED_LAYERS)
    ]
    # Without a list of kinds, the window may be meant for some layers only.
    if window and told and not (all(told) if kinds else any(told)):
        raise KvplugError(f"it has a sliding window of {window} tokens, but does not pass that to attention.")


def discover_without_weights(skeleton: Any, is_explained: bool) -> LayerDiscovery | None:
    """Discover the layers of a model on the meta device, or refuse it. Return None if it cannot be judged there.

    If its configuration has already given a reason (`is_explained`), what may only follow from that is left out.
    """
    with quiet(), torch.device("meta"):
        try:
            return discover_layers(skeleton, check_config=not is_explained)
        except KvplugError:
            raise
        except Exception as error:  # the model's own code runs here, and can raise anything
            if is_explained or _needs_values(error):
                return None
            raise KvplugError(
                f"its code fails when it is run on tokens alone, with no attention mask: {first_line(error)}"
            ) from error


def _imports_attention_interface(model: Any) -> bool:
    """Whether the code of any of the model's parts can reach the interface."""
    files = modelling_files(model) - {transformers.modeling_utils}
    return any(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in files)


def _declared_window(config: Any) -> int:
    """Return the sliding window that takes effect within the context, or 0."""
    # A field that the configuration's class does not declare is one that the model does not read.
    if not hasattr(type(config), "sliding_window"):
        return 0
    window: int = max(layer.sliding_window or 0 for layer in layer_configs(config))
    return window if window < context_length(config) else 0


def _needs_values(error: Exception) -> bool:
    """Whether the meta device may be the cause. Such a model is judged once its weights are there."""
    return isinstance(error, RuntimeError) or "meta" in str(error).lower()
