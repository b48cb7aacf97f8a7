"""The benchmark's measurements."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from kvplug.errors import KvplugError
from kvplug_cli.bench.contestants import Run, kvplug_ops, peers
from kvplug_cli.bench.machine import ROTATED_BYTES, memory_reader, resident_bytes
from kvplug_cli.bench.timing import time_in_turns
from kvplug_cli.bench.workload import BLOCK_SIZE, LatentWorkload, Workload

OURS, MEMORY = "kvplug", "memory"
MOST_COPIES = 1024


@dataclass(frozen=True)
class Race:
    work: Workload | LatentWorkload
    milliseconds: dict[str, float]  # each contestant's median
    fastest_peer: str
    speedup: float  # the median of the rounds' ratios to that peer
    speedup_range: list[float]
    gigaflops: float
    gigabytes_per_second: float | None
    memory_gigabytes_per_second: float | None


@dataclass(frozen=True)
class PoolCost:
    pool_megabytes: float
    milliseconds: float
    extra_megabytes: float | None  # how much the process grew while it ran its first steps


def race(work: Workload, threads: int, rounds: int) -> Race:
    copies = _copies(work.cache_bytes) if work.is_decode else 1
    field = {name: make(work, copies, threads) for name, make in {OURS: kvplug_ops, **peers(work)}.items()}
    return _judge(work, field, work.cache_bytes, threads, rounds)


def latent_race(work: LatentWorkload, threads: int, rounds: int) -> Race:
    """It needs torch and, for decode, transformers."""
    if work.is_decode:
        from kvplug_cli.bench.mla_layer import DecodeStep

        step = DecodeStep(work)
        field = {OURS: step.exported(_copies(work.layer_bytes), threads), "transformers": step.original(threads)}
    else:
        from kvplug_cli.bench.mla_prefill import Prompt

        prompt = Prompt(work)
        field = {OURS: prompt.kvplug_ops(threads), "torch SDPA": prompt.torch_sdpa(threads)}
    return _judge(work, field, work.layer_bytes, threads, rounds)


def _copies(size: int) -> int:
    return min(-(-ROTATED_BYTES // size), MOST_COPIES)


def _judge(
    work: Workload | LatentWorkload, field: dict[str, list[Run]], decode_bytes: int, threads: int, rounds: int
) -> Race:
    ours = field[OURS][0]()
    for name, runs in field.items():
        if not np.allclose(runs[0](), ours, rtol=0, atol=1e-4):
            raise KvplugError(f"kvplug and {name} give different outputs, so their times cannot be compared.")

    with ThreadPoolExecutor(threads) as pool:
        limit = {MEMORY: [memory_reader(pool, threads)]} if work.is_decode else {}
        seconds = time_in_turns({**field, **limit}, rounds)
    median = {name: float(np.median(times)) for name, times in seconds.items()}
    peer = min(field.keys() - {OURS}, key=median.__getitem__)
    ratios = seconds[peer] / seconds[OURS]
    return Race(
        work,
        milliseconds={name: median[name] * 1e3 for name in field},
        fastest_peer=peer,
        speedup=float(np.median(ratios)),
        speedup_range=[float(ratios.min()), float(ratios.max())],
        gigaflops=work.flops / median[OURS] / 1e9,
        gigabytes_per_second=decode_bytes / median[OURS] / 1e9 if limit else None,
        memory_gigabytes_per_second=ROTATED_BYTES / median[MEMORY] / 1e9 if limit else None,
    )


def pool_costs(work: Workload, threads: int, rounds: int) -> list[PoolCost]:
    """The same decode step in a pool that just holds it, and in one that is 1 GiB larger."""
    block_bytes = work.cache_bytes // work.context * BLOCK_SIZE
    field, growth = {}, {}
    for spare in (0, 2**30 // block_bytes):
        name = str(spare)
        field[name] = kvplug_ops(work, 1, threads, spare) * 50
        before = resident_bytes()
        for run in field[name]:
            run()
        after = resident_bytes()
        growth[name] = None if before is None or after is None else (after - before) / 1e6
    return [
        PoolCost((work.cache_bytes + int(name) * block_bytes) / 1e6, float(np.median(times)) * 1e3, growth[name])
        for name, times in time_in_turns(field, rounds).items()
    ]
