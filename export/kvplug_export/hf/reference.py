"""The logits of a transformers model, and how far 16-bit rounding moves them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kvplug_export.hf.rope import long_rope_after
from kvplug_export.hf.source import Source
from kvplug_export.verify.reference import Distances, Reference
from kvplug_export.verify.replay import Row
from kvplug_export.verify.sequences import CHUNK, Passage

MATMULS = (torch.nn.functional.linear, torch.matmul, torch.Tensor.matmul, torch.addmm, torch.bmm)
FLOAT16_GAIN = 2**3  # it has three more bits than bfloat16


def source_reference(source: Source, passages: Sequence[Passage], dtype: str) -> Reference:
    """Run the source in float32. For a 16-bit export, the noise is transformers' own error in that type."""
    reference = Reference.of(passages, _rows(source.model, passages))
    if dtype == "float32":
        return reference
    noise = _run_in(dtype, source, reference)
    if dtype == "float16" and not np.isfinite(noise.error).all():
        # transformers overflows where the export keeps float32's range.
        coarse = _run_in("bfloat16", source, reference)
        noise = Distances(coarse.error / FLOAT16_GAIN, coarse.kl / FLOAT16_GAIN**2, coarse.shortfall / FLOAT16_GAIN)
    return replace(reference, noise={dtype: noise})


def _run_in(dtype: str, source: Source, reference: Reference) -> Distances:
    model = source.in_type(dtype)
    with _Float32Sums():
        return reference.distances(_rows(model, reference.passages))


class _Float32Sums(TorchFunctionMode):
    """16-bit matrix products as a GPU does them: summed in float32, and rounded once. Most CPUs' own are very slow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in MATMULS or not args:
            return func(*args, **kwargs or {})
        return func(*(arg.float() if torch.is_tensor(arg) else arg for arg in args), **kwargs or {}).to(args[0].dtype)


@torch.no_grad()
def _rows(model: Any, passages: Sequence[Passage]) -> Iterator[Row]:
    """Run each passage in chunks, since eager attention's memory grows with the square of its input."""
    # The first chunk must show LongRoPE whether the sequence is long.
    first_cut = max(CHUNK, long_rope_after(model.config) + 1)
    for index, (tokens, first) in enumerate(passages):
        cache = None
        cuts = [0, *range(first_cut, len(tokens), CHUNK), len(tokens)]
        for start, end in pairwise(cuts):
            wanted = range(max(start, first), end)
            chunk = torch.from_numpy(tokens[None, start:end])
            output = model(chunk, cache=cache, use_cache=True, logits_to_keep=max(len(wanted), 1))
            cache = output.cache
            logits = output.logits[0].float().numpy()
            for position in wanted:
                yield Row(index, position, logits[position - end])
