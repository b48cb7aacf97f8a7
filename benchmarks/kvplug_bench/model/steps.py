"""`kvplug bench MODEL`: time whole steps of an exported model, on each back end in turn."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from kvplug.backends.base import Model
from kvplug.backends.registry import open_model
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.step import Segment, pack_step
from kvplug.testing.report import Report
from kvplug_bench.clocks import host_clock, warm_loop
from kvplug_bench.harness import Result, measure

DECODE_STEPS = 8  # in a run

RunStep = Callable[[], Array]


def benchmark_steps(
    folder: Path,
    backends: Sequence[str],
    threads: int | None,
    context: int,
    prefill: int,
    batches: Sequence[int],
    rounds: int,
) -> Report:
    """Time a prefill, and a decode step of each batch. `context` and `prefill` are cut to what every back end takes."""
    models = {name: open_model(folder, name, threads if name == "cpu" else None) for name in backends}
    context = min(context, *(model.limits.max_context for model in models.values()))
    prefill = min(prefill, context, *(model.limits.max_tokens for model in models.values()))
    results = {}
    for batch in batches:
        prefills = {}
        decodes = {}
        for name, model in models.items():
            if batch > model.limits.max_batch or batch * model.limits.blocks_for(context) > model.limits.max_blocks:
                raise KvplugError(
                    f"{name} cannot hold {batch} sequences of {context} tokens. Lower --batch or --context."
                )
            prefills[name], decodes[name] = _prepare_steps(model, context, prefill, batch)
        results[f"prefill of {prefill}"] = _time(prefills, prefill, 1, rounds)
        results[f"decode, {batch} x {context}"] = _time(decodes, batch, DECODE_STEPS, rounds)

    table = [["", "back end", "ms", "tokens/s", "speed over the first", "logits within"]]
    table += [_row(title, name, result) for title, result in results.items() for name in models]
    return Report({"steps": [{"title": title, **result} for title, result in results.items()]}, [table])


def _prepare_steps(model: Model, context: int, prefill: int, batch: int) -> list[RunStep]:
    """Fill a cache, and return a prefill and a decode step. Both write what it already holds, so they can repeat."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(model.manifest.vocab_size, size=(batch, context)).tolist()
    runner = model.runner(batch * model.limits.blocks_for(context))
    tables = rng.permutation(runner.size.num_blocks).reshape(batch, -1).tolist()
    for sequence, table in zip(tokens, tables, strict=True):
        for start in range(0, context, prefill):
            runner.run(pack_step([Segment(sequence[start : start + prefill], start, table)], runner.block_size))
    decode = [Segment(sequence[-1:], context - 1, table) for sequence, table in zip(tokens, tables, strict=True)]
    prompt = [Segment(tokens[0][:prefill], 0, tables[0])]
    return [partial(runner.run, pack_step(segments, runner.block_size)) for segments in (prompt, decode)]


def _time(steps: Mapping[str, RunStep], tokens: int, repeats: int, rounds: int) -> Result:
    """Time one step on each back end, and compare its speed and its logits with the first back end's."""
    logits = [step() for step in steps.values()]
    timings = measure({name: warm_loop(step, repeats) for name, step in steps.items()}, rounds, host_clock)
    return {
        "milliseconds": timings.medians(1e3),
        "tokens_per_second": {name: tokens / timings.median(name) for name in steps},
        "speedup": {name: timings.speedup(name, over=next(iter(steps))) for name in steps},
        "largest_logit_difference": float(np.abs(np.subtract(logits, logits[0])).max()),
    }


def _row(title: str, backend: str, result: Result) -> list[str]:
    return [
        title,
        backend,
        f"{result['milliseconds'][backend]:.4g}",
        f"{result['tokens_per_second'][backend]:.0f}",
        f"{result['speedup'][backend]:.2f}x",
        f"{result['largest_logit_difference']:.1e}",
    ]
