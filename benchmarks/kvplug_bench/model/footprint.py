"""What each model costs beside its speed: its size, its resident memory, and its distance from the unquantised one."""

from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from statistics import fmean

import numpy as np

from kvplug.backends.cpu import CpuModel
from kvplug.dtypes import Array
from kvplug.model.folder import WEIGHTS
from kvplug.model.step import Segment, pack_step
from kvplug_bench.harness import OURS, Result
from kvplug_bench.model.bench import Bench
from kvplug_bench.model.peer import Request
from kvplug_bench.model.resident import resident_bytes

Logits = Callable[[list[int]], Array | None]


def footprints(bench: Bench) -> Iterator[Result]:
    sizes = {OURS: (bench.folder / WEIGHTS).stat().st_size} | {peer.name: peer.weight_bytes for peer in bench.peers}
    divergences = _divergences(bench)
    request = Request(bench.workloads.passage(min(bench.sizes.prefills)), bench.sizes.decode_steps)
    for (name, size), path in zip(sizes.items(), [bench.folder, *bench.peer_paths], strict=True):
        yield {
            "name": name,
            "megabytes": size / 1e6,
            "kl_divergence": divergences.get(name),
            "resident_megabytes": resident_bytes(path, bench.threads, bench.vocab_size, request) / 1e6,
        }


def kl_divergence(expected: Array, found: Array) -> float:
    """Return the mean over the rows of two sets of logits, in nats."""
    expected, found = map(_log_softmax, (expected, found))
    return float((np.exp(expected) * (expected - found)).sum(axis=1).mean())


def _divergences(bench: Bench) -> dict[str, float]:
    if bench.reference is None:
        return {}
    reference = CpuModel(bench.reference, bench.threads)
    models: dict[str, Logits] = {OURS: partial(_logits, CpuModel(bench.folder, bench.threads))}
    models |= {peer.name: peer.logits for peer in bench.peers}
    found: dict[str, list[float]] = {}
    for passage in _passages(bench):
        expected = _logits(reference, passage)
        for name, logits_of in models.items():
            if (logits := logits_of(passage)) is not None:
                found.setdefault(name, []).append(kl_divergence(expected, logits))
    return {name: fmean(values) for name, values in found.items()}


def _passages(bench: Bench) -> list[list[int]]:
    """Return passages from all over Python's reference manual, which comes with Python and calibrates nothing."""
    tokens = bench.workloads.tokenizer.encode("\n".join(text for _, text in sorted(topics.items())))
    count, length = bench.sizes.judged
    return [tokens[start : start + length] for start in np.linspace(0, len(tokens) - length, count).astype(int)]


def _logits(model: CpuModel, tokens: list[int]) -> Array:
    runner = model.runner(model.limits.blocks_for(len(tokens)))
    segment = Segment(tokens, 0, range(runner.size.num_blocks), len(tokens))
    return runner.run(pack_step([segment], runner.block_size))


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
