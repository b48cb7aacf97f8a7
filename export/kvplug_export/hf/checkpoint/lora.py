"""A weight with a LoRA update merged into it."""

from dataclasses import dataclass

import torch

from kvplug_export.hf.checkpoint.lazy import ALL, LazyTensor


@dataclass(frozen=True)
class Update:
    """`scaling * up @ down`, which is `[outputs, inputs]`. With DoRA, each output then gets the norm `magnitude`."""

    down: LazyTensor
    up: LazyTensor
    scaling: float
    magnitude: LazyTensor | None


class MergedWeight(LazyTensor):
    """It is worked out in float32, and not rounded to the base's type."""

    dtype = torch.float32

    def __init__(self, base: LazyTensor, update: Update, inputs_first: bool) -> None:
        """`inputs_first` is for an embedding or a Conv1D, whose weight is `[inputs, outputs]`."""
        self.base = base
        self._update = update
        self._inputs_first = inputs_first
        self.shape = base.shape
        self.stored_bytes = base.stored_bytes

    def read(self, rows: slice = ALL) -> torch.Tensor:
        magnitude = self._update.magnitude
        if magnitude is None:
            return self._updated(rows)
        if self._inputs_first:
            whole = self._updated(ALL)
            return whole[rows] * (magnitude.read().float() / whole.norm(dim=0))
        part = self._updated(rows)
        return part * (magnitude.read(rows).float() / part.norm(dim=1))[:, None]

    def _updated(self, rows: slice) -> torch.Tensor:
        down = self._update.down.read().float()
        up = self._update.up.read().float()
        left, right = (down.T, up.T) if self._inputs_first else (up, down)
        return torch.addmm(self.base.read(rows).float(), left[rows], right, alpha=self._update.scaling)
