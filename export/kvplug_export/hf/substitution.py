"""Putting our attention and experts in the place of a transformers model's own."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.moe import ExpertsInterface

from kvplug.errors import KvplugError
from kvplug_export.hf.attention import Indices, KeyValueAttention, LatentAttention
from kvplug_export.hf.experts import AllExperts

IMPLEMENTATION = "kvplug"  # our name in transformers' interfaces
# What a model passes to attention and the export applies.
APPLIED_ARGUMENTS = {"scaling", "sliding_window", "softcap", "s_aux", "is_causal"}
# What a model hands down from its own call, or needs only in training. None of it changes the result.
INERT_ARGUMENTS = {
    "dropout",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
}


class LayerDiscovery(torch.nn.Module):
    """Makes our form of each attention and each set of experts that the model calls, and computes none."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: Any = torch.nn.ModuleList()
        self.experts: Any = torch.nn.ModuleList()

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if not options.get("is_causal", getattr(module, "is_causal", True)):
            raise KvplugError("its attention is not causal.")
        sinks = options.get("s_aux")
        if sinks is not None and sinks.is_meta:  # without weights, only their number is needed
            sinks = torch.zeros_like(sinks, device="cpu")
        attributes = {
            "scale": None if options.get("scaling") is None else float(options["scaling"]),
            "window": options.get("sliding_window") or None,
            "softcap": float(options.get("softcap") or 0) or None,
            "sinks": None if sinks is None else sinks.tolist(),
        }
        given = {name: setting for name, setting in attributes.items() if setting is not None}
        if _is_latent(module):
            self.layers.append(LatentAttention(query, key, value, given, partial(type(module).expand_kv, module)))
            value = self.layers[-1].value_up
        else:
            self.layers.append(KeyValueAttention(query, key, value, given))
        return query.new_zeros(*query.shape[:2], value.shape[2])

    def route(self, module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        self.experts.append(AllExperts(module))
        return torch.zeros_like(hidden)


class Emitter:
    """Calls the layers that were discovered, each in its turn."""

    def __init__(self, discovery: LayerDiscovery, step: Indices, caches: Sequence[Tensor]) -> None:
        self.step = step
        self.written: list[Tensor] = []
        self._layers = iter(discovery.layers)
        self._experts = iter(discovery.experts)
        self._caches = iter(caches)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        layer = next(self._layers)
        caches = [next(self._caches) for _ in layer.cache_rows]
        results: tuple[Tensor, list[Tensor]] = layer(query, key, value, self.step, caches)
        output, written = results
        self.written += written
        return output

    def route(self, module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        output: Tensor = next(self._experts)(hidden, chosen, shares)
        return output


# Not every model hands its keyword arguments down to attention, so the handler cannot travel as one.
_handler: ContextVar[LayerDiscovery | Emitter] = ContextVar("handler")


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    _check_arguments(attention_mask, options)
    query, key, value = (tensor.transpose(1, 2).squeeze(0) for tensor in (query, key, value))
    return _handler.get().attend(module, query, key, value, options).unsqueeze(0), None


def _experts(module: Any, *routed: Tensor, **named: Tensor) -> Tensor:
    return _handler.get().route(module, *routed, *named.values())


AttentionInterface.register(IMPLEMENTATION, _attention)
ExpertsInterface.register(IMPLEMENTATION, _experts)


@contextmanager
def handled_by(model: Any, handler: LayerDiscovery | Emitter) -> Iterator[None]:
    """In this block, send the model's calls of attention and experts to `handler`.

    `model` is a whole model or any part of one that has its `config`, and takes a batch of one.
    """
    with ExitStack() as undo:
        undo.callback(_handler.reset, _handler.set(handler))
        for setting in ("_attn_implementation", "_experts_implementation"):
            undo.callback(setattr, model.config, setting, getattr(model.config, setting))
            setattr(model.config, setting, IMPLEMENTATION)
        # Attention then gets the latent as its key, and the rotary key as its value.
        for module in filter(_is_latent, model.modules()):
            module.expand_kv = lambda latent, rotary: (latent, rotary)
            undo.callback(delattr, module, "expand_kv")
        yield


def _check_arguments(mask: Any, options: dict[str, Any]) -> None:
    """Refuse what would be left out. It may matter only to long prompts, where no check would notice."""
    reasons = []
    given = {name for name, setting in options.items() if setting is not None}
    if unknown := sorted(given - APPLIED_ARGUMENTS - INERT_ARGUMENTS):
        reasons.append(
            f"it passes {', '.join(f'`{name}`' for name in unknown)} to attention, which kvplug does not apply."
        )
    if mask is not None:
        reasons.append("it adds a mask or a bias of its own to the attention scores.")
    if reasons:
        raise KvplugError(" Also, ".join(reasons))


def _is_latent(module: Any) -> bool:
    return hasattr(module, "expand_kv")
