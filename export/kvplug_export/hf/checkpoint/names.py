"""The model's own names for a checkpoint's tensors, which transformers renames as it loads them."""

from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key


class ModelNames:
    """Finds the parameter of `skeleton`, a model on the meta device, that a tensor is loaded into."""

    def __init__(self, skeleton: Any) -> None:
        self._skeleton = skeleton
        self._state = skeleton.state_dict()
        conversions = get_model_conversion_mapping(skeleton)
        self._renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]

    def own(self, name: str) -> str:
        """Return the model's name for a tensor. One that is only a part of a parameter is not given the whole's."""
        prefix = self._skeleton.base_model_prefix
        renamed, _ = rename_source_key(name, self._renamings, [], prefix, self._state)
        return name if name in self._state and renamed not in self._state else renamed

    def has(self, name: str) -> bool:
        return self.own(name) in self._state

    def shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._state[self.own(name)].shape) if self.has(name) else None

    def module(self, name: str) -> torch.nn.Module | None:
        """Return the module that has this tensor as a parameter, if one does."""
        own = self.own(name)
        return self._skeleton.get_submodule(own.rpartition(".")[0]) if own in self._state else None

    def ties(self) -> dict[str, str]:
        """Return the parameter that each tied one is a copy of."""
        return dict(self._skeleton.get_expanded_tied_weights_keys(all_submodels=True))
