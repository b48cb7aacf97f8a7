"""The benchmark's measurements."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug_bench.cpu.contestants import cache_write, kvplug_ops, peers
from kvplug_bench.cpu.mla_prefill import Prompt
from kvplug_bench.cpu.onnx_layers import layers_run
from kvplug_bench.cpu.race import Effort, Entry, Race, run_race
from kvplug_bench.cpu.step_data import StepData, repeated, stored
from kvplug_bench.cpu.workload import BLOCK_SIZE, CpuWorkload, LatentWorkload
from kvplug_bench.machine import on_each_thread, resident_bytes, rotated_bytes
from kvplug_bench.peers.ggml import Ggml
from kvplug_bench.timing import Contestant, time_in_turns

MOST_COPIES = 128
LARGE_POOL_BYTES = 2**30


@dataclass(frozen=True)
class PoolCost:
    pool_megabytes: float
    milliseconds: float
    extra_megabytes: float | None  # how much the process grew while it ran its first steps


class Suite:
    """Races a workload once for each effort, on the same data."""

    def __init__(self, efforts: Sequence[Effort], ggml: Ggml | None = None) -> None:
        self.efforts, self.ggml = efforts, ggml
        self._baseline: StepData | None = None  # the narrow types of one step share it
        self._far_behind: dict[object, set[str]] = {}

    def races(self, work: CpuWorkload | LatentWorkload) -> Iterator[Race]:
        if isinstance(work, LatentWorkload):
            return self._layer(work) if work.is_decode else self._latent_prefill(work)
        return self._write(work) if work.kind == "write" else self._attention(work)

    def _attention(self, work: CpuWorkload) -> Iterator[Race]:
        data = replace(_data(work), has_peers=work.kind != "drafts" and work.cache != "fp8")
        baseline = _baseline_of(work)
        if not (self._baseline and self._baseline.work == baseline):
            self._baseline = _data(baseline) if baseline else None
        for effort in self.efforts:
            field = peers(data.dense, effort.threads, self.ggml) if data.has_peers else {}
            before = kvplug_ops(self._baseline, effort.threads) if self._baseline else None
            yield self._race(work, kvplug_ops(data, effort.threads), field, effort, before)

    def _write(self, work: CpuWorkload) -> Iterator[Race]:
        data = _data(work)
        node, inputs, caches = cache_write(data)
        for effort in self.efforts:
            ours = Contestant(layers_run([node], inputs, caches, {}, effort.threads), steps=data.copies)
            race = run_race(work, ours, {"memcpy": partial(_memcpy, data, effort.threads)}, effort)
            for cache, rows in zip(data.paged, data.new_rows, strict=True):
                if (
                    cache[-1].reshape(-1, *rows.shape[1:])[data.blocks[1]].tobytes()
                    != stored(rows, cache.dtype).tobytes()
                ):
                    raise KvplugError(f"The cache does not hold what was written, in {work.title}.")
            yield race

    def _latent_prefill(self, work: LatentWorkload) -> Iterator[Race]:
        prompt = Prompt(work)
        for effort in self.efforts:
            field = peers(prompt.dense, effort.threads, self.ggml)
            yield self._race(work, prompt.kvplug_ops(effort.threads), field, effort)

    def _layer(self, work: LatentWorkload) -> Iterator[Race]:
        from kvplug_bench.cpu.mla_layer import DecodeStep  # it needs transformers

        step = DecodeStep(work)
        for effort in self.efforts:
            ours = step.exported(_copies(work.cache_bytes), effort.threads)
            yield run_race(work, ours, {"transformers": partial(step.original, effort.threads)}, effort)

    def _race(
        self,
        work: CpuWorkload | LatentWorkload,
        ours: Contestant,
        field: dict[str, Entry],
        effort: Effort,
        baseline: Contestant | None = None,
    ) -> Race:
        """A peer that was far behind at the last context sits out a costly step, where one run can take seconds."""
        series = replace(work, context=0, queries=0), effort.threads
        is_costly = work.kind == "prefill" or work.cache_bytes > rotated_bytes()
        out = self._far_behind.get(series, set()) if is_costly else set()
        race = run_race(work, ours, {name: entry for name, entry in field.items() if name not in out}, effort, baseline)
        self._far_behind[series] = out | race.far_behind
        return race


def _copies(size: int) -> int:
    return min(-(-rotated_bytes() // size), MOST_COPIES)


def _data(work: CpuWorkload) -> StepData:
    held = replace(work, cache="float32") if work.kind == "write" else work  # as much as memcpy writes
    return StepData(work, 1 if work.kind == "prefill" else _copies(held.cache_bytes))


def _baseline_of(work: CpuWorkload) -> CpuWorkload | None:
    if work.kind == "drafts":
        return replace(work, kind="decode", queries=1)
    return replace(work, cache="float32") if work.kind == "decode" and work.cache != "float32" else None


def _memcpy(data: StepData, threads: int) -> Contestant:
    """Of the op's float32 inputs, to as many places, in one piece for each thread."""
    targets = [repeated(rows, data.copies) for rows in data.new_rows]
    pairs = [(target, rows) for each, rows in zip(targets, data.new_rows, strict=True) for target in each]

    def pieces(thread: int) -> list[tuple[int, int, int]]:
        parts = [[np.array_split(array, threads)[thread] for array in pair] for pair in pairs]
        return [(target.ctypes.data, rows.ctypes.data, rows.nbytes) for target, rows in parts]

    def copy(calls: list[tuple[int, int, int]], _alive: list[Array] = targets) -> None:
        for arguments in calls:
            ctypes.memmove(*arguments)

    return Contestant(partial(on_each_thread, copy, [*map(pieces, range(threads))]), steps=data.copies)


def pool_costs(work: CpuWorkload, threads: int, rounds: int) -> list[PoolCost]:
    """The same decode step in a pool that just holds it, and in a much larger one."""
    block_bytes = work.cache_bytes // (work.batch * work.context) * BLOCK_SIZE
    field, growth = {}, {}
    for spare in (0, LARGE_POOL_BYTES // block_bytes):
        name = str(spare)
        field[name] = [kvplug_ops(StepData(work, 1, spare), threads).run] * 50
        before = resident_bytes()
        for run in field[name]:
            run()
        after = resident_bytes()
        growth[name] = None if before is None or after is None else (after - before) / 1e6
    return [
        PoolCost((work.cache_bytes + int(name) * block_bytes) / 1e6, float(np.median(times)) * 1e3, growth[name])
        for name, times in time_in_turns(field, rounds).items()
    ]
