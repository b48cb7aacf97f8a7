"""The logits of a transformers model, and how far 16-bit rounding moves them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kvplug_export.hf.layer_progress import reporting_layers
from kvplug_export.hf.rope import long_rope_after
from kvplug_export.hf.source import Source
from kvplug_export.verify.reference import Distances, Reference
from kvplug_export.verify.replay import Row, rows_per_step
from kvplug_export.verify.sequences import CHUNK, Passage

MATMULS = (torch.nn.functional.linear, torch.matmul, torch.Tensor.matmul, torch.addmm, torch.bmm)
FLOAT16_GAIN = 2**3  # it has three more bits than bfloat16


def source_reference(
    source: Source, passages: Sequence[Passage], dtype: str, progress: Callable[[str], object] = lambda stage: None
) -> Reference:
    """Run the source in float32. For a 16-bit export, the noise is transformers' own error in that type."""
    reference = Reference.of(passages, _rows(source.model, passages, "Running the source model", progress))
    if dtype == "float32":
        return reference
    noise = _run_in(dtype, source, reference, progress)
    if dtype == "float16" and not np.isfinite(noise.error).all():
        # transformers overflows where the export keeps float32's range.
        coarse = _run_in("bfloat16", source, reference, progress)
        noise = Distances(coarse.error / FLOAT16_GAIN, coarse.kl / FLOAT16_GAIN**2, coarse.shortfall / FLOAT16_GAIN)
    return replace(reference, noise={dtype: noise})


def _run_in(dtype: str, source: Source, reference: Reference, progress: Callable[[str], object]) -> Distances:
    model = source.in_type(dtype)
    with _Float32Sums():
        return reference.distances(_rows(model, reference.passages, f"Running it in {dtype}", progress))


class _Float32Sums(TorchFunctionMode):
    """16-bit matrix products as a GPU does them: summed in float32, and rounded once. Most CPUs' own are very slow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in MATMULS or not args:
            return func(*args, **kwargs or {})
        return func(*(arg.float() if torch.is_tensor(arg) else arg for arg in args), **kwargs or {}).to(args[0].dtype)


def first_step(config: Any) -> int:
    """Return the most tokens of a passage's first step, which must show LongRoPE whether the sequence is long."""
    return max(CHUNK, long_rope_after(config) + 1)


def _steps(config: Any, passages: Sequence[Passage]) -> Iterator[tuple[int, int, int]]:
    """Yield each step's passage, start and end. Eager attention's memory grows with the square of its input."""
    rows = rows_per_step(config.vocab_size)
    for index, (tokens, first) in enumerate(passages):
        start = 0
        while start < len(tokens):
            end = min(start + (CHUNK if start else first_step(config)), max(start, first) + rows, len(tokens))
            yield index, start, end
            start = end


@torch.no_grad()
def _rows(model: Any, passages: Sequence[Passage], stage: str, progress: Callable[[str], object]) -> Iterator[Row]:
    """Run the passages. Each step reads the weights once."""
    steps = list(_steps(model.config.get_text_config(), passages))
    cache = None
    for number, (index, start, end) in enumerate(steps, 1):
        tokens, first = passages[index]
        wanted = range(max(start, first), end)
        chunk = torch.from_numpy(tokens[None, start:end])
        with reporting_layers(model, f"{stage}: step {number} of {len(steps)},", progress):
            output = model(chunk, cache=cache if start else None, use_cache=True, logits_to_keep=max(len(wanted), 1))
        cache = output.cache
        for position in wanted:
            yield Row(index, position, output.logits[0, position - end].to(torch.float32, copy=True).numpy())
        del output  # before the next step makes its own logits
