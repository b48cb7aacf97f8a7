"""What becomes of a model's calls at the seams: first they are recorded, and then they are traced as our ops."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvplug.errors import KvplugError
from kvplug.model.spec import ModelSpec, PoolSpec, StateSpec
from kvplug_export.hf.attention import KeyValueAttention, LatentAttention, is_latent
from kvplug_export.hf.experts import AllExperts
from kvplug_export.hf.indices import Indices
from kvplug_export.hf.recurrent import Recurrence


class LayerDiscovery(torch.nn.Module):
    """Makes our form of each attention, recurrence and set of experts that the model calls, and computes none."""

    def __init__(self, check_inputs: Callable[..., None]) -> None:
        super().__init__()
        self.layers: Any = torch.nn.ModuleList()
        self.experts: Any = torch.nn.ModuleList()
        self.caches: list[StateSpec] = []
        self.pools: list[PoolSpec] = []
        self.state_names: list[list[str]] = []  # for each of `layers`, the caches or the pool that it uses
        self.model_layers: list[int] = []  # and the model's layer that it is a part of
        self._current = 0
        self._check_inputs = check_inputs
        self._cached: list[tuple[Tensor, Tensor, list[str]]] = []

    @property
    def heads(self) -> int:
        """The heads of the first attention, or without any, those of the first recurrent state."""
        attention = [layer.heads for layer in self.layers if not isinstance(layer, Recurrence)]
        recurrent = [pool.slot_shape[0] for pool in self.pools if pool.kind == "recurrent"]
        return int([*attention, *recurrent, 1][0])

    def spec(self, optional_inputs: Any = ()) -> ModelSpec:
        """Return the interface of the float32 model."""
        return ModelSpec(self.caches, optional_inputs, pools=self.pools)

    def enter_layer(self, index: int) -> None:
        self._current = index

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        self._check_inputs(query, key, value)
        attributes = _attention_attributes(module, options)
        if is_latent(module):
            latent = LatentAttention(query, key, value, attributes, partial(type(module).expand_kv, module))
            self._add(latent, self._new_caches(latent.cache_rows))
            return query.new_zeros(*query.shape[:2], latent.value_up.shape[2])

        # A layer shares a cache if it is given the very keys and values that an earlier one was.
        shared = [names for keys, values, names in self._cached if _is_same(keys, key) and _is_same(values, value)]
        layer = KeyValueAttention(query, key, value, attributes, writes=not shared)
        names = shared[0] if shared else self._new_caches(layer.cache_rows)
        self._add(layer, names)
        self._cached.append((key, value, names))
        return query.new_zeros(*query.shape[:2], value.shape[2])

    def recur(self, make: Callable[[], Recurrence], *inputs: Tensor) -> Tensor:
        self._check_inputs(*inputs)
        layer = make()
        earlier = [pool for pool in self.pools if (pool.kind, pool.layer) == (layer.kind, self._current)]
        pool = PoolSpec(layer.kind, self._current, layer.slot_shape, len(earlier))
        self.pools.append(pool)
        self._add(layer, [pool.name])
        return inputs[0].new_zeros(len(inputs[0]), *layer.output_shape)

    def route(self, module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        self._check_inputs(hidden, chosen, shares)
        self.experts.append(AllExperts(module))
        return torch.zeros_like(hidden)

    def _new_caches(self, rows: Mapping[str, Any]) -> list[str]:
        # A model may attend twice in a layer, or run its layers twice.
        number = max(self._current, self.caches[-1].layer + 1) if self.caches else self._current
        caches = [StateSpec(kind, number, "float32", *row) for kind, row in rows.items()]
        self.caches += caches
        return [cache.name for cache in caches]

    def _add(self, layer: torch.nn.Module, state_names: list[str]) -> None:
        self.layers.append(layer)
        self.state_names.append(state_names)
        self.model_layers.append(self._current)


class Emitter:
    """Calls the layers that were discovered, each in its turn."""

    def __init__(self, discovery: LayerDiscovery, step: Indices, states: Mapping[str, Tensor]) -> None:
        self.step = step
        self.states = dict(states)  # each cache and pool, as it was last written
        self._layers = zip(discovery.layers, discovery.state_names, strict=True)
        self._experts = iter(discovery.experts)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        return self._call_next(query, key, value)

    def recur(self, make: Callable[[], Recurrence], *inputs: Tensor) -> Tensor:
        return self._call_next(*inputs)

    def route(self, module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        output: Tensor = next(self._experts)(hidden, chosen, shares)
        return output

    def _call_next(self, *inputs: Tensor) -> Tensor:
        layer, names = next(self._layers)
        results: tuple[Tensor, list[Tensor]] = layer(*inputs, self.step, [self.states[name] for name in names])
        output, written = results
        self.states.update(zip(names, written, strict=True))
        return output


def _attention_attributes(module: Any, options: dict[str, Any]) -> dict[str, Any]:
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
    return {name: setting for name, setting in attributes.items() if setting is not None}


def _is_same(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are one view of the same memory."""
    layouts = [(tensor.storage_offset(), tensor.shape, tensor.stride()) for tensor in (first, second)]
    return first.untyped_storage() is second.untyped_storage() and layouts[0] == layouts[1]
