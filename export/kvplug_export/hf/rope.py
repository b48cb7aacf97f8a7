"""Rotary embeddings that would not trace as they are: those that adapt to a batch, and those for images' grids."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvplug_export.hf.indices import Indices

ADAPTIVE_ROPE = ("dynamic", "longrope")


def long_rope_after(config: Any) -> int:
    """Return the length past which LongRoPE takes its long factors, or 0 if that never happens."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return 0
    switch = rope["original_max_position_embeddings"]
    return int(switch) if switch < config.max_position_embeddings else 0


@contextmanager
def unadapted_rope(model: Any) -> Iterator[None]:
    """In this block, no rotary module looks for the largest position. In an export, `FixedRope` does that work."""
    with ExitStack() as undo:
        for module in _adaptive_modules(model):
            undo.callback(setattr, module, "rope_type", module.rope_type)
            module.rope_type = "default"
        yield


def _adaptive_modules(model: Any) -> list[Any]:
    return [part for part in model.modules() if getattr(part, "rope_type", None) in ADAPTIVE_ROPE]


class FixedRope(torch.nn.Module):
    """Fixes a model's adaptive rotary modules, in place, at the factors of a short sequence."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._switch = long_rope_after(model.config)
        # Dynamic RoPE only departs from the default past the context, where kvplug does not go.
        self._short = _adaptive_modules(model)
        self.long = torch.nn.ModuleList(deepcopy(self._short) if self._switch else [])
        for modules, position in ((self._short, 0), (self.long, self._switch)):
            for module in modules:
                module(torch.zeros(1), torch.tensor([[position]]))
                module.rope_type = "default"

    @contextmanager
    def by_sequence(self, step: Indices) -> Iterator[None]:
        """In this block, the tokens of a long sequence take the long factors."""
        with ExitStack() as undo:
            for short, long in zip(self._short, self.long, strict=False):
                short.forward = partial(_either, short.forward, long, self._are_long(step))
                undo.callback(delattr, short, "forward")
            yield

    def _are_long(self, step: Indices) -> Tensor:
        """Return whether each token belongs to a long sequence, as `[tokens, 1]`."""
        tokens = torch.arange(step.slot_mapping.shape[0], dtype=torch.int32)[:, None]
        is_own = (step.cu_seqlens_q[:-1] <= tokens) & (tokens < step.cu_seqlens_q[1:])
        return (is_own * step.seq_lens).amax(dim=1, keepdim=True) > self._switch


@contextmanager
def text_only_rope(model: Any) -> Iterator[None]:
    """In this block, a multimodal rotary embedding takes all its frequencies from its first axis of positions.

    For text the axes are equal. transformers interleaves them in place, which traces as a long chain of scatters.
    """
    with ExitStack() as undo:
        for module in model.modules():
            if hasattr(module, "recomposition_frequencies"):
                module.recomposition_frequencies = partial(_from_first_axis, module.recomposition_frequencies)
                undo.callback(delattr, module, "recomposition_frequencies")
        yield


def _from_first_axis(recompose: Any, tables: Tensor, *arguments: Any) -> Tensor:
    """`tables` is `[axes, 1, tokens, size]`. The order of its columns is found from constants, which are folded."""
    axes, _, _, size = tables.shape
    columns = recompose(torch.arange(size).repeat(axes, 1, 1, 1), *arguments)
    return tables[0].index_select(2, columns.flatten())


def _either(short: Any, long: Any, are_long: Tensor, *arguments: Any, **named: Any) -> tuple[Tensor, ...]:
    pairs = zip(long(*arguments, **named), short(*arguments, **named), strict=True)
    return tuple(torch.where(are_long, *pair) for pair in pairs)
