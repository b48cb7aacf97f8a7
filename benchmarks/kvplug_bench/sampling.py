"""The host's work in a step: sampling, beside a sampler that sorts, and the engine around a model that takes no time.

Run it with: python -m kvplug_bench.sampling [MODEL_FOLDER]
"""

import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kvplug.backends.base import Limits, memory_limits
from kvplug.dtypes import Array
from kvplug.model.folder import TOKENIZER, Manifest, read_manifest
from kvplug.model.sampling import RowSettings
from kvplug.model.spec import BLOCK_SIZE, CacheSize, Step
from kvplug.runtime.engine import Engine
from kvplug.runtime.inputs import InputProcessor
from kvplug.runtime.sampling.params import SamplingParams
from kvplug.runtime.sampling.sampler import Sampler
from kvplug.runtime.text.tokenizer import Tokenizer
from kvplug_bench.harness import OURS, Implementation, measure

ROWS = 64
VOCAB_SIZE = 152_064
ROUNDS = 5
STEPS = 100
SPREADS = {"peaked": 4.0, "flat": 0.01}  # the logits' standard deviation
SETTINGS = {
    "top-p 0.9": SamplingParams(temperature=0.8, top_p=0.9),
    "top-p 0.5": SamplingParams(temperature=0.8, top_p=0.5),
    "top-k 20, top-p 0.8": SamplingParams(temperature=0.7, top_k=20, top_p=0.8),
}
SORTING = "sorting"


def cpu_clock(implementation: Implementation) -> float:
    """Time a run by this thread's CPU clock. All of the work is on it."""
    start = time.thread_time()
    implementation.run()
    return time.thread_time() - start


def sample_by_sorting(logits: Array, params: SamplingParams, generator: np.random.Generator) -> int:
    """The usual way, with a sort and a random number for each token."""
    weights = np.exp((logits.astype(np.float64) - logits.max()) / params.temperature)
    ranked = np.sort(weights)[::-1][: params.top_k or None]
    cumulative = np.cumsum(ranked)
    weights[weights < ranked[np.searchsorted(cumulative, params.top_p * cumulative[-1])]] = 0
    return int((weights / generator.standard_exponential(len(weights))).argmax())


def time_sampling(logits: Array, params: SamplingParams, rounds: int = ROUNDS) -> dict[str, float]:
    """Return the milliseconds that each sampler takes for all the rows."""
    samplers: dict[str, Callable[[Array], int]] = {
        OURS: Sampler(params, []).sample,
        SORTING: partial(sample_by_sorting, params=params, generator=np.random.default_rng(0)),
    }
    runs = {name: Implementation(partial(_sample_rows, sample, logits)) for name, sample in samplers.items()}
    return measure(runs, rounds, cpu_clock).medians(1e3)


def _sample_rows(sample: Callable[[Array], int], logits: Array) -> list[int]:
    return [sample(row) for row in logits]


class _InstantModel:
    """A `Model`, and its `ModelRunner`, that returns the same logits for every step."""

    block_size = BLOCK_SIZE

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.size = CacheSize(1, 1, 1)
        self._logits = np.random.default_rng(0).standard_normal((ROWS, manifest.vocab_size), np.float32)

    @property
    def limits(self) -> Limits:
        return memory_limits(self.manifest, 1 << 50)

    def runner(self, num_blocks: int, num_slots: int = 1, num_window_blocks: int | None = None) -> Any:
        self.size = CacheSize(num_blocks, num_slots, num_window_blocks or num_blocks)
        return self

    def sample(self, step: Step, rows: Iterable[RowSettings]) -> Array:
        return self._logits[: len(step.logit_rows)]


def time_engine(folder: Path, batch: int, steps: int = STEPS) -> float:
    """Return the microseconds of a greedy step without the model: scheduling, packing, argmax and detokenizing."""
    manifest = replace(read_manifest(folder), max_context=ROUNDS * steps + 8)
    engine = Engine(_InstantModel(manifest), cache_tokens=batch * (manifest.max_context + 2 * BLOCK_SIZE))
    tokenizer = Tokenizer(folder, {}) if (folder / TOKENIZER).exists() else None
    inputs = InputProcessor(folder, manifest, engine.limits, tokenizer)
    params = inputs.read_options({"max_new_tokens": manifest.max_context, "ignore_eos": True, "repetition_penalty": 1})
    for sequence in inputs.make_sequences([[token] for token in range(batch)], params):
        engine.add(sequence)
    engine.step()
    run = Implementation(lambda: [engine.step() for _ in range(steps)], steps=steps)
    return measure({OURS: run}, ROUNDS, cpu_clock).medians(1e6)[OURS]


def main(folders: Iterable[str]) -> None:
    print(f"Sampling {ROWS} rows of {VOCAB_SIZE:,} logits, on one thread")
    for shape, spread in SPREADS.items():
        logits = spread * np.random.default_rng(0).standard_normal((ROWS, VOCAB_SIZE), np.float32)
        for title, params in SETTINGS.items():
            times = time_sampling(logits, params)
            print(f"  {shape}, {title}: {times[OURS]:.1f} ms; by sorting, {times[SORTING]:.0f} ms")
    for folder in folders:
        print(f"A greedy step of {folder}, without the model")
        for batch in (1, ROWS):
            print(f"  batch {batch}: {time_engine(Path(folder), batch):.0f} us")


if __name__ == "__main__":
    main(sys.argv[1:])
