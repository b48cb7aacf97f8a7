"""A weight with a LoRA update merged into it."""

import math
from dataclasses import dataclass
from functools import cached_property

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
        self.stored_bytes = math.prod(base.shape) * self.dtype.itemsize

    def read(self, rows: slice = ALL) -> torch.Tensor:
        magnitude = self._update.magnitude
        if magnitude is None:
            return self._updated(rows)
        part = self._updated(rows)
        if self._inputs_first:
            return part * (magnitude.read().float() / self._column_norms)
        return part * (magnitude.read(rows).float() / _norms(part, axis=1))[:, None]

    @cached_property
    def _column_norms(self) -> torch.Tensor:
        return _norms(torch.stack([_norms(self._updated(rows), axis=0) for rows in self.row_ranges()]), axis=0)

    def _updated(self, rows: slice) -> torch.Tensor:
        down = self._update.down.read().float()
        up = self._update.up.read().float()
        left, right = (down.T, up.T) if self._inputs_first else (up, down)
        return torch.addmm(self.base.read(rows).float(), left[rows], right, alpha=self._update.scaling)


def _norms(matrix: torch.Tensor, axis: int) -> torch.Tensor:
    return matrix.square().sum(axis).sqrt()
