"""Whole steps of an exported model, on each back end in turn."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvplug.backends.base import Model
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.step import Segment, pack_step
from kvplug_bench.timing import time_in_turns

DECODES = 8  # in a round


@dataclass(frozen=True)
class StepTimes:
    title: str
    milliseconds: dict[str, float]  # each back end's median
    tokens_per_second: dict[str, float]
    speedup: dict[str, float]  # over the first back end: the median of the rounds' ratios
    largest_logit_difference: float  # between any back end and the first


def time_steps(models: Mapping[str, Model], context: int, prefill: int, batch: int, rounds: int) -> list[StepTimes]:
    """`context` and `prefill` are cut to what every back end takes."""
    limits = [model.limits for model in models.values()]
    context = min(context, *(each.max_context for each in limits))
    prefill = min(prefill, context, *(each.max_tokens for each in limits))
    for name, each in zip(models, limits, strict=True):
        if batch > each.max_batch or batch * each.blocks_for(context) > each.max_blocks:
            raise KvplugError(f"{name} cannot hold {batch} sequences of {context} tokens. Lower --batch or --context.")
    steps = {name: _steps(model, context, prefill, batch) for name, model in models.items()}
    prefills, decodes = ({name: pair[kind] for name, pair in steps.items()} for kind in range(2))
    return [
        _timed(f"prefill of {prefill}", prefills, prefill, 1, rounds),
        _timed(f"decode, {batch} x {context}", decodes, batch, DECODES, rounds),
    ]


def _steps(model: Model, context: int, prefill: int, batch: int) -> list[Callable[[], Array]]:
    """Both write what the cache already holds, so they can be repeated."""
    limits, rng = model.limits, np.random.default_rng(0)
    tokens = rng.integers(model.manifest.vocab_size, size=(batch, context)).tolist()
    runner = model.runner(batch * limits.blocks_for(context))
    tables = rng.permutation(runner.num_blocks).reshape(batch, -1).tolist()
    for sequence, table in zip(tokens, tables, strict=True):
        for start in range(0, context, prefill):
            runner.run(pack_step([Segment(sequence[start : start + prefill], start, table)], runner.block_size))
    decode = [Segment(sequence[-1:], context - 1, table) for sequence, table in zip(tokens, tables, strict=True)]
    prompt = [Segment(tokens[0][:prefill], 0, tables[0])]
    return [partial(runner.run, pack_step(segments, runner.block_size)) for segments in (prompt, decode)]


def _timed(title: str, runs: Mapping[str, Callable[[], Array]], tokens: int, repeats: int, rounds: int) -> StepTimes:
    logits = [run() for run in runs.values()]
    seconds = time_in_turns({name: [run] * repeats for name, run in runs.items()}, rounds)
    first = next(iter(seconds.values()))
    return StepTimes(
        title,
        milliseconds={name: float(np.median(times)) * 1e3 for name, times in seconds.items()},
        tokens_per_second={name: tokens / float(np.median(times)) for name, times in seconds.items()},
        speedup={name: float(np.median(first / times)) for name, times in seconds.items()},
        largest_logit_difference=float(np.abs(np.subtract(logits, logits[0])).max()),
    )
