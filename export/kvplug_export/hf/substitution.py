"""The seams that transformers' families share, at which our layers take the place of a model's own.

Attention and experts have interfaces, in which an implementation is registered. The recurrences are functions of which
each modelling file has its own copy, under the same name.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from threading import RLock
from types import ModuleType
from typing import Any

from torch import Tensor
from transformers import AttentionInterface
from transformers.activations import ACT2FN
from transformers.integrations.moe import ExpertsInterface

from kvplug.errors import KvplugError
from kvplug_export.hf.attention import is_latent
from kvplug_export.hf.handlers import Emitter, LayerDiscovery
from kvplug_export.hf.recurrent import Convolution, GatedDeltaRule, Mamba2Scan

IMPLEMENTATION = "kvplug"  # our name in transformers' interfaces
# What a model passes to attention and the export applies.
ATTENTION_ARGUMENTS = {"scaling", "sliding_window", "softcap", "s_aux", "is_causal"}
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
# A recurrent layer may be handed the rotary tables that are meant for attention.
RECURRENCE_ARGUMENTS = {"position_embeddings"}

# Not every model hands its keyword arguments down to its layers, so the handler cannot travel as one.
_handler: ContextVar[LayerDiscovery | Emitter] = ContextVar("handler")
# A modelling file is the whole process's, so only one thread at a time may replace its functions.
_replacing = RLock()


@contextmanager
def handled_by(model: Any, handler: LayerDiscovery | Emitter) -> Iterator[None]:
    """In this block, send the model's calls of attention, recurrences and experts to `handler`.

    `model` is a whole model or any part of one that has its `config`, and takes a batch of one.
    """
    with _replacing, ExitStack() as undo:
        undo.callback(_handler.reset, _handler.set(handler))
        for setting in ("_attn_implementation", "_experts_implementation"):
            undo.callback(setattr, model.config, setting, getattr(model.config, setting))
            setattr(model.config, setting, IMPLEMENTATION)
        # Attention then gets the latent as its key, and the rotary key as its value.
        for module in filter(is_latent, model.modules()):
            module.expand_kv = lambda latent, rotary: (latent, rotary)
            undo.callback(delattr, module, "expand_kv")
        for file in modelling_files(model):
            for name in FUNCTIONS.keys() & vars(file).keys():
                theirs = getattr(file, name)
                undo.callback(setattr, file, name, theirs)
                setattr(file, name, partial(_ours_if_handled, FUNCTIONS[name], theirs))
        yield


def modelling_files(model: Any) -> set[ModuleType]:
    """Return the Python modules that define the model's parts and their base classes."""
    classes = {base for child in model.children() for part in child.modules() for base in type(part).__mro__}
    return {sys.modules[each.__module__] for each in classes if each.__module__ in sys.modules}


def _ours_if_handled(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Another thread may be running a model of the same family, and it gets the original."""
    return (theirs if _handler.get(None) is None else ours)(*args, **kwargs)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    _check_arguments("attention", options, ATTENTION_ARGUMENTS)
    if attention_mask is not None:
        raise KvplugError("it adds a mask or a bias of its own to the attention scores.")
    query, key, value = (tensor.transpose(1, 2).squeeze(0) for tensor in (query, key, value))
    return _handler.get().attend(module, query, key, value, options).unsqueeze(0), None


def _experts(module: Any, *routed: Tensor, **named: Tensor) -> Tensor:
    return _handler.get().route(module, *routed, *named.values())


def _convolution(
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    dilation: int = 1,
    **options: Any,
) -> Tensor:
    """`hidden_states` and the result are `[1, channels, tokens]`."""
    _check_arguments("a convolution", options | {"cache": cache})
    silu = activation in ("silu", "swish")
    make = partial(Convolution, conv1d, silu, dilation)
    output = _handler.get().recur(make, hidden_states.transpose(1, 2).squeeze(0))
    if activation is not None and not silu:
        output = ACT2FN[activation](output)
    return output.unsqueeze(0).transpose(1, 2)


def _gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    chunk_size: int | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> tuple[Tensor, None]:
    _check_arguments("the gated delta rule", options | {"output_final_state": output_final_state or None})
    query, key, value, g, beta = (tensor.squeeze(0) for tensor in (query, key, value, g, beta))
    make = partial(GatedDeltaRule, key, value, g, use_qk_l2norm_in_kernel)
    return _handler.get().recur(make, query, key, value, g, beta).unsqueeze(0), None


def _mamba2_scan(module: Any, hidden: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: Any, **options: Any) -> Tensor:
    _check_arguments("Mamba-2's scan", options | {"cache": cache})
    inputs = (tensor.squeeze(0) for tensor in (hidden, b, c, dt))
    return _handler.get().recur(partial(Mamba2Scan, module), *inputs).unsqueeze(0)


def _check_arguments(seam: str, options: dict[str, Any], known: Collection[str] = RECURRENCE_ARGUMENTS) -> None:
    """Refuse what would be left out. It may matter only to long prompts, where no check would notice."""
    given = {name for name, setting in options.items() if setting is not None}
    if unknown := sorted(given.difference(known, INERT_ARGUMENTS)):
        names = ", ".join(f"`{name}`" for name in unknown)
        raise KvplugError(f"it passes {names} to {seam}, which kvplug does not apply.")


AttentionInterface.register(IMPLEMENTATION, _attention)
ExpertsInterface.register(IMPLEMENTATION, _experts)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "torch_recurrent_gated_delta_rule": _gated_delta_rule,
    "mamba2_scan_forward": _mamba2_scan,
}
